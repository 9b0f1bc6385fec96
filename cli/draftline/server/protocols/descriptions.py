"""Answers the routes that describe the server and its models, in each protocol's shape."""

import hashlib
import statistics
import time

from draftline import __version__
from draftline.engine.engine import Engine
from draftline.server.catalog import Served
from draftline.server.protocols.exchange import Json
from draftline.server.protocols.fields import Fields

_STARTED = int(time.time())
_STARTED_AT = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(_STARTED))
OLLAMA_VERSION = {"version": "0.12.11", "draftline": __version__}
"""Clients compare `version` with Ollama's own. This is the first that has all the fields that we take."""


def model(served: Served) -> Json:
    """Both OpenAI's and Anthropic's clients accept this shape, and that of `models`."""
    return {
        "id": served.name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "draftline",
        "type": "model",
        "display_name": served.name,
        "created_at": _STARTED_AT,
        "lifecycle": "active",
        "max_model_len": served.context_size,
        "max_input_tokens": served.context_size,
    }


def models(offered: list[Served]) -> Json:
    paging = {"has_more": False, "first_id": offered[0].name, "last_id": offered[-1].name}
    return {"object": "list", "data": [*map(model, offered)], **paging}


def props(fields: Fields, served: Served, engine: Engine) -> Json:
    return {
        "default_generation_settings": {"n_ctx": served.context_size, "params": {}},
        "model_alias": served.name,
        "model_path": served.header.path.name,
        "chat_template": engine.chat_template,
        "modalities": {"vision": False, "audio": False},
        "build_info": f"draftline {__version__}",
    }


def tags(offered: list[Served]) -> Json:
    listed = [
        {
            "name": one.name,
            "model": one.name,
            "modified_at": _STARTED_AT,
            "size": one.header.weight_bytes,
            "digest": hashlib.sha256(ascii((one.name, one.header.matrices)).encode()).hexdigest(),
            "details": _details(one),
        }
        for one in offered
    ]
    return {"models": listed}


def show(fields: Fields, served: Served, engine: Engine) -> Json:
    """Clients take `context_length` for what they may send, so it is the server's and not the model's."""
    family = served.header.architecture
    return {
        "modified_at": _STARTED_AT,
        "template": engine.chat_template,
        "parameters": f"num_ctx {served.context_size}",
        "details": _details(served),
        "model_info": {
            "general.architecture": family,
            "general.basename": served.name,
            f"{family}.context_length": served.context_size,
        },
        "capabilities": ["completion", "tools", *["thinking"] * engine.can_reason],
    }


def _details(served: Served) -> Json:
    header = served.header
    return {
        "format": "gguf",
        "family": header.architecture,
        "families": [header.architecture],
        "parameter_size": header.text("general.size_label"),
        "quantization_level": statistics.mode(one.format for one in header.matrices.values()),
    }
