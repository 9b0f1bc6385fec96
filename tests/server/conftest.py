import threading
from contextlib import ExitStack, closing, contextmanager, nullcontext

import anthropic
import httpx2
import ollama
import openai
import pytest

from draftline import Engine
from draftline.models.header import read_header
from draftline.server.access import Access
from draftline.server.app import App
from draftline.server.catalog import Served
from draftline.server.listening import Server, bound
from draftline.server.service import Service
from lab.loopback_server import LoopbackServer
from tests.rigs import puppet
from tests.rigs.puppet import Puppet


class Clients:
    """The official SDKs, which check every response against their own models."""

    def __init__(self, url):
        self.port = int(url.rpartition(":")[2])
        self.http = httpx2.Client(base_url=url, timeout=60, trust_env=False)
        strict = {"api_key": "any", "max_retries": 0, "_strict_response_validation": True}
        self.openai = openai.OpenAI(base_url=f"{url}/v1", http_client=self.http, **strict)
        self.anthropic = anthropic.Anthropic(base_url=url, http_client=self.http, **strict)
        self.ollama = ollama.Client(url, trust_env=False)

    def close(self):
        self.ollama.close()
        self.http.close()


@pytest.fixture(scope="module")
def server(main_gguf, draft_gguf, kernels):
    with closing(
        LoopbackServer("-m", main_gguf, "-md", draft_gguf, "-c", 1024, "--seed", 1, "--draft-max", 3, "-t", 1)
    ) as started:
        yield started


@pytest.fixture(scope="module")
def clients(server):
    with closing(Clients(server.url)) as made:
        yield made


@pytest.fixture(scope="module")
def reference(main_gguf, draft_gguf, kernels):
    """An engine that says what the server should answer. Nothing may rig it, as it is shared."""
    with Engine(model=main_gguf, draft=draft_gguf, ctx_size=1024, threads=1) as engine:
        yield engine


@pytest.fixture
def new_server(main_gguf, kernels):
    with ExitStack() as running:
        yield lambda *options: running.enter_context(
            closing(LoopbackServer("-m", main_gguf, "-t", 1, *options))
        )


@pytest.fixture(scope="session")
def served():
    """The same server on a thread, for an engine that a test has rigged."""

    @contextmanager
    def serve(engine, most_answers=16, most_connections=50):
        with (
            bound("127.0.0.1", 0) as listener,
            closing(Clients(f"http://127.0.0.1:{listener.getsockname()[1]}")) as made,
        ):
            made.service = Service(
                Served(
                    "rigged",
                    engine.context_size,
                    read_header(engine._pair.main.weights.path),
                    lambda _: nullcontext(engine),
                ),
                most_answers,
            )
            server = Server(App(made.service, Access(), print), most_connections=most_connections, grace=0)
            (thread := threading.Thread(target=server.serve_on, args=[listener])).start()
            try:
                yield made
            finally:
                server.should_exit = True
                thread.join()

    return serve


@pytest.fixture(scope="module")
def rig(served, llama_source, tmp_path_factory):
    """A scripted Qwen 3, and clients of a server for it."""
    models = llama_source / "models"
    path = puppet.write(
        tmp_path_factory.mktemp("puppet") / "m.gguf",
        models / "ggml-vocab-qwen35.gguf",
        models / "templates/Qwen-Qwen3-0.6B.jinja",
    )
    with (
        Engine(model=path, temperature=0, draft_max=3, prompt_cache=False, threads=1) as engine,
        served(engine) as clients,
    ):
        yield Puppet(engine), clients
