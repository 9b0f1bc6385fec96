"""Says how to point each well-known agent at the server.

By themselves, agents assume a context of 200,000 tokens or more, and give up while a CPU reads their prompt.
"""

import json
import shlex

from draftline.server.catalog import Served

_HOUR_MS = 3_600_000


def client_settings(address: str, model: Served, *, has_key: bool) -> list[str]:
    """Returns lines to paste into a shell. A key is left to the variable DRAFTLINE_API_KEY."""
    url = "http://" + address.replace("0.0.0.0:", "127.0.0.1:").replace("[::]:", "[::1]:")
    size, answer = model.context_size, min(model.context_size // 4, 8192)
    key = '"$DRAFTLINE_API_KEY"' if has_key else "none"
    provider = f'name="draftline",base_url="{url}/v1",stream_idle_timeout_ms={_HOUR_MS}'
    provider += ',env_key="DRAFTLINE_API_KEY"' * has_key
    options = {
        "baseURL": f"{url}/v1",
        "timeout": False,
        "apiKey": "{env:DRAFTLINE_API_KEY}" if has_key else "none",
    }
    models = {"local": {"limit": {"context": size, "output": answer}}}
    opencode = {
        "provider": {"draftline": {"npm": "@ai-sdk/openai-compatible", "options": options, "models": models}}
    }
    return [
        "Claude Code:",
        f"  ANTHROPIC_BASE_URL={url} ANTHROPIC_AUTH_TOKEN={key} API_TIMEOUT_MS={_HOUR_MS} "
        f"CLAUDE_STREAM_IDLE_TIMEOUT_MS={_HOUR_MS} "  # By default, it gives up after ten minutes of pings.
        f"CLAUDE_CODE_MAX_CONTEXT_TOKENS={size} CLAUDE_CODE_MAX_OUTPUT_TOKENS={answer} claude --model local",
        "Codex:",
        f"  codex -m local -c model_provider=draftline -c model_context_window={size} "
        f"-c 'model_providers.draftline={{{provider}}}'",
        "OpenCode:",
        f"  OPENCODE_CONFIG_CONTENT={shlex.quote(json.dumps(opencode))} opencode -m draftline/local",
    ]
