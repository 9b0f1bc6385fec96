"""`draftline serve` loads a pair, and answers HTTP requests until it is stopped."""

import os
import sys
from contextlib import ExitStack, closing
from typing import Annotated

from draftline.commands.options import option, with_options
from draftline.errors import InputError
from draftline.settings.schema import OPTIONS, Settings

_LEFT_OUT = ("prompt", "file", "raw", "prediction", "logprobs", "json", "show_drafts")
_BATCH_SIZE = 8
_SWITCH_SECONDS = 0.0005
"""The engine loop lets go of the GIL often, and waits this long for it while a large request is read."""


@with_options([name for name in OPTIONS if name not in _LEFT_OUT])
def serve(
    profile: str | None,
    flags: dict[str, object],
    host: Annotated[
        str, option("--host ADDRESS", "Where to listen. Only this machine can reach the default.")
    ] = "127.0.0.1",
    port: Annotated[int, option("--port N", "0 takes any free one.", min=0, max=65535)] = 8080,
    keys: Annotated[
        list[str] | None,
        option("--api-key KEY", "Clients must send this key. Repeatable. Default: DRAFTLINE_API_KEY."),
    ] = None,
    no_key: Annotated[
        bool, option("--no-api-key", "Let anyone who can reach --host use the server without a key.")
    ] = False,
    hosts: Annotated[
        list[str] | None,
        option("--allow-host NAME", "A name by which clients reach this machine, or *. Repeatable."),
    ] = None,
    origins: Annotated[
        list[str] | None,
        option("--allow-origin URL", "Let a web page from here call the server, or *. Repeatable."),
    ] = None,
    alias: Annotated[
        str | None, option("--alias NAME", "The model's name for clients. Default: that of its file.")
    ] = None,
    embedding_model: Annotated[
        str | None,
        option(
            "--embedding-model SPEC", "The model behind /v1/embeddings and /api/embed, named as for --model."
        ),
    ] = None,
    most_answers: Annotated[
        int, option("--max-queue N", "Most answers that run or wait. More get status 429.", min=1)
    ] = 128,
    most_connections: Annotated[
        int, option("--max-connections N", "Most open connections. More get status 503.", min=1)
    ] = 200,
    grace: Annotated[
        int,
        option("--grace SECONDS", "How long answers may go on after SIGTERM or Ctrl-C.", min=0, max=86400),
    ] = 5,
) -> None:
    """Serve the model to editors, agents and other clients of OpenAI's, Anthropic's or Ollama's API.

    The sampling and prompt options are defaults, which each request may override. A request whose model
    is the name of a profile gets that profile, if its models are on disk.

    \b
    draftline serve
    draftline serve -P qwen3-8b
    draftline serve --host 0.0.0.0 --api-key "$KEY"
    """
    from draftline.commands.prompt_input import note_unused
    from draftline.commands.terminal.reporter import TerminalReporter
    from draftline.server.access import checked_access
    from draftline.server.listening import Server, bound
    from draftline.settings.addresses import address_text
    from draftline.settings.resolve import default_profile, note_no_draft, resolve, seconds_to_keep

    host, reporter = host.strip("[]"), TerminalReporter()
    # Clients' prompts reach the disk only if the operator asks for that.
    settings = resolve(profile, flags, defaults=Settings(prompt_cache="prompt_cache_size" in flags))
    if settings.raw:
        raise InputError("The profile sets raw: drop that, and send such prompts to /v1/completions.")
    note_unused(settings, reporter)
    if not (keys or no_key) and (key := os.environ.get("DRAFTLINE_API_KEY")):
        keys = [key]
    access = checked_access(host, keys or (), hosts or (), origins or (), no_key=no_key)

    keep_alive = seconds_to_keep(settings, flags)

    from draftline.engine.embeddings import Embeddings
    from draftline.engine.input_processor import check_options
    from draftline.engine.pool import ModelPool
    from draftline.placement.pair import with_draft_on_disk
    from draftline.server.app import App
    from draftline.server.catalog import Catalog
    from draftline.server.client_settings import client_settings
    from draftline.server.service import Service

    with bound(host, port) as listener, ModelPool(_BATCH_SIZE) as pool, ExitStack() as others:
        check_options(settings := with_draft_on_disk(settings, reporter))
        embeddings = None
        if embedding_model is not None:
            embeddings = others.enter_context(closing(Embeddings(embedding_model, settings, reporter)))
        catalog = Catalog(pool, flags, keep_alive, reporter)
        default = catalog.start(settings, profile or (None if "model" in flags else default_profile()), alias)
        service = Service(default, most_answers, catalog, embeddings)
        app = App(
            service, access, lambda line: reporter.aside(line) if settings.stats or "\n" in line else None
        )
        note_no_draft(settings, reporter)
        address = address_text(*listener.getsockname()[:2])
        print(
            f"Serving {default.name} at http://{address}/v1 (context: {default.context_size:,} tokens).",
            flush=True,
        )
        for line in client_settings(address, default, has_key=bool(keys)) if settings.stats else ():
            reporter.aside(line)
        sys.setswitchinterval(_SWITCH_SECONDS)
        Server(app, most_connections=most_connections, grace=grace).serve_on(listener)
