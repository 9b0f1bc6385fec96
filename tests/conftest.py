import hashlib
import os
import shutil
import signal
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from draftline import Engine, Reporter
from draftline.placement import gpus
from draftline.storage import folders, records
from lab.loopback_hub import LoopbackHub
from lab.loopback_workers import LoopbackWorker
from tests.rigs import tiny
from tests.rigs.gpus import Machine

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

# Only tests/gpu/ wants a GPU, and runs only if asked. The others expect the CPU, even on a Mac.
if not os.environ.get("DRAFTLINE_TESTS_GPU"):
    collect_ignore = ["gpu"]
    os.environ.update(backend.hidden_by for backend in gpus.BACKENDS)

# A shell's background job ignores Ctrl-C, and so would the commands that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def _own_user_state(request, tmp_path_factory):
    """Only Hugging Face's cache is shared with the user, so that real models are downloaded once."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(dir="/tmp") as sockets:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME") or str(cache / "huggingface"))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        patch.delenv("DRAFTLINE_PROFILE", raising=False)
        # A socket's path must be short. With DRAFTLINE_TESTS_KEEP_ALIVE=1s, every command is tried warm.
        patch.setenv("XDG_RUNTIME_DIR", sockets)
        patch.setenv("DRAFTLINE_KEEP_ALIVE", os.environ.get("DRAFTLINE_TESTS_KEEP_ALIVE", "0"))
        records.write(folders.cache("warm-models-explained.json"), True)
        # A build is named after its sources, so it can be kept between runs. Timings must not be.
        kept, own = request.config.cache.mkdir("kernels"), folders.cache("kernels")
        shutil.copytree(kept, own, ignore=shutil.ignore_patterns("*.json"))
        yield
        shutil.copytree(own, kept, ignore=shutil.ignore_patterns("*.json"), dirs_exist_ok=True)


@pytest.fixture(autouse=True)
def _nothing_remembered():
    """The prompts of one test must not reach the next."""
    shutil.rmtree(folders.cache("prompts"), ignore_errors=True)


@pytest.fixture(scope="session")
def main_gguf(tmp_path_factory):
    return tiny.write_gguf(tmp_path_factory.mktemp("tiny") / "main.gguf")


@pytest.fixture(scope="session")
def draft_gguf(tmp_path_factory):
    return tiny.write_gguf(tmp_path_factory.mktemp("tiny") / "draft.gguf", noise=0.08)


@pytest.fixture(scope="session")
def kernels():
    from draftline.backend.kernels import instruction_sets, loader

    if not instruction_sets.available():
        pytest.skip("this CPU cannot run the kernels")
    return loader.load(Reporter())


class Notes(Reporter):
    def __init__(self):
        self.all = []

    def note(self, text):
        self.all.append(text)


@pytest.fixture
def notes():
    return Notes()


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)


@pytest.fixture
def engine(main_gguf, draft_gguf, kernels):
    with Engine(model=main_gguf, draft=draft_gguf, ctx_size=1024) as engine:
        yield engine


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """For child processes: huggingface_hub reads its environment once, when it is imported."""
    hub = LoopbackHub()
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "huggingface"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    for name in ("HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    yield hub
    hub.close()


@pytest.fixture(scope="session")
def worker():
    """It stands in for a GPU too: to llama.cpp, it is one."""
    with closing(LoopbackWorker("-t", 1, "--kernels", "off")) as started:
        yield started


@pytest.fixture
def new_worker():
    with ExitStack() as running:
        yield lambda *options: running.enter_context(
            closing(LoopbackWorker("-t", 1, "--kernels", "off", *options))
        )


@pytest.fixture(scope="session")
def llama_source(request):
    from lab.llama_source import unpacked

    return unpacked(request.config.cache.mkdir("llama-source"))


@pytest.fixture(scope="module")
def real_models(request, kernels, tmp_path_factory):
    """The converted models stay in pytest's cache, under a name that changes with the converter's code."""
    from draftline.backend.library import VERSION
    from draftline.models import convert

    code = b"".join(path.read_bytes() for path in sorted(Path(convert.__file__).parent.glob("*.py")))
    kept = request.config.cache.mkdir("models") / hashlib.sha256(code + VERSION.encode()).hexdigest()[:12]
    for stale in {*kept.parent.iterdir()} - {kept}:
        shutil.rmtree(stale, ignore_errors=True)
    kept.mkdir(exist_ok=True)
    built = folders.cache("kernels")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("real")))
        folders.cache("").mkdir()
        folders.cache("models").symlink_to(kept)
        folders.cache("kernels").symlink_to(built)
        yield
