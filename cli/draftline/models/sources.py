"""Work out where a named model will come from, without fetching any weights."""

import hashlib
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from draftline.errors import DraftlineError, InputError, brief, suggestion
from draftline.models import choose, hub
from draftline.models.convert import store
from draftline.models.disk import Need
from draftline.models.header import Header, read_model, whole_model
from draftline.models.spec import HubSpec, LocalFile, LocalFolder, parse
from draftline.models.staging import StagedWeights
from draftline.reporting import Reporter

MAIN_QUANTS = ("Q4_K_M", "Q8_0")
DRAFT_QUANTS = ("Q8_0", "Q4_K_M")

_METADATA_FILES = (
    *("config.json", "tokenizer.json", "tokenizer_config.json", "tokenizer.model"),
    *("chat_template.jinja", "chat_template.json"),
    *("1_Pooling/config.json", "modules.json"),  # Only an embedding model has these.
)
_SAMPLING_FILE = "generation_config.json"
"""Earlier releases did not read it, and what they fetched or converted must do without it."""


class Source:
    """A GGUF on disk, named by its first shard. Subclasses are for one that must be downloaded or made."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()

    def is_ready(self) -> bool:
        """Whether `fetch` can do without the network."""
        return True

    def header(self, reporter: Reporter) -> Header:
        """Returns the GGUF's header, or the one it will have once converted. No weights are fetched."""
        return read_model(self.path)

    def needs(self, reporter: Reporter) -> list[Need]:
        """Returns the disk space that `fetch` will take. The list is empty if it has nothing to do."""
        return []

    def download(self, reporter: Reporter) -> None:
        """Does the part of `fetch` that needs the network. That part works without llama.cpp."""

    def fetch(self, reporter: Reporter) -> Path:
        """Download or convert the model if need be."""
        return self.path

    def heads_beside(self) -> Sequence["Source"]:
        """Returns the files in the model's repo or folder that are named as trained heads, best first."""
        # A folder may hold many models, so a head's file name must contain the model's name.
        model = re.sub(r"(?:-qat)?[-._](?:UD-)?[^-.]+$", "", self.path.stem).lower()
        files = [path.name for path in self.path.parent.glob("*") if model in path.name.lower()]
        return [Source(self.path.with_name(name)) for name in choose.head_files(files)]


class _Download(Source):
    def __init__(self, repo: hub.Repo, shards: list[str]) -> None:
        super().__init__(repo.path(shards[0]))
        self._repo, self._shards = repo, shards

    def is_ready(self) -> bool:
        return self._repo.has(*self._shards)

    def header(self, reporter: Reporter) -> Header:
        return whole_model([self._repo.header(name) for name in self._shards])

    def needs(self, reporter: Reporter) -> list[Need]:
        return self._repo.needs(self._shards)

    def download(self, reporter: Reporter) -> None:
        self.fetch(reporter)

    def fetch(self, reporter: Reporter) -> Path:
        first, *_ = (self._repo.download(name, reporter) for name in self._shards)
        return first

    def heads_beside(self) -> Sequence[Source]:
        return [_Download(self._repo, [name]) for name in choose.head_files(self._repo.files)]


class _FolderConversion(Source):
    def __init__(self, target: Path, folder: Path, weights: list[str], quant: str) -> None:
        super().__init__(target)
        self._folder, self._weights, self._quant = folder, weights, quant

    def header(self, reporter: Reporter) -> Header:
        return store.predict_header(self._folder, str(self._folder), self._quant, self.path)

    def needs(self, reporter: Reporter) -> list[Need]:
        sizes = [path.stat().st_size for name in self._weights if (path := self._folder / name).exists()]
        return [store.need(sum(sizes), self.header(reporter))]

    def fetch(self, reporter: Reporter) -> Path:
        store.convert(self._folder, self._weights, str(self._folder), self._quant, self.path, reporter)
        return self.path


class _RepoConversion(Source):
    def __init__(self, target: Path, repo: hub.Repo, quant: str) -> None:
        super().__init__(target)
        self._repo, self._quant = repo, quant
        self._weights = StagedWeights(repo, choose.safetensors(repo.files))
        self._metadata = [name for name in _METADATA_FILES if name in repo.files]
        if _SAMPLING_FILE in repo.files and not self.is_ready():
            self._metadata.append(_SAMPLING_FILE)

    def is_ready(self) -> bool:
        return self._repo.has(*self._metadata) and not self._weights.missing()

    def header(self, reporter: Reporter) -> Header:
        return store.predict_header(self._described_in(reporter), self._repo.name, self._quant, self.path)

    def needs(self, reporter: Reporter) -> list[Need]:
        header = self.header(reporter)
        self._weights.claim()  # The other model of the pair may be another quant of this repo.
        return [*self._repo.needs(self._weights.missing()), store.need(self._weights.size(), header)]

    def download(self, reporter: Reporter) -> None:
        self._described_in(reporter)
        self._weights.fetch(reporter)

    def fetch(self, reporter: Reporter) -> Path:
        folder = self._described_in(reporter)
        self._weights.claim()
        if not self.path.exists():  # Another command may have made it since.
            weights = [str(path.absolute()) for path in self._weights.fetch(reporter)]
            store.convert(folder, weights, self._repo.name, self._quant, self.path, reporter)
        self._weights.release()
        return self.path

    def _described_in(self, reporter: Reporter) -> Path:
        """Returns the folder that holds all but the weights."""
        config, *_ = (self._repo.download(name, reporter) for name in self._metadata)
        return config.parent


def find(name: str, preferred: Sequence[str], *, offline: bool) -> Source:
    """`preferred` lists the quants to take when the name has none."""
    spec = parse(name)
    if isinstance(spec, LocalFile):
        return Source(spec.path.with_name(choose.shards(spec.path.name)[0]))
    if isinstance(spec, LocalFolder):
        return _in_folder(spec, preferred)

    if source := _ready(hub.Repo.remembered(spec), spec, preferred):
        return source
    try:
        if offline or hub.offline_by_environment():
            raise InputError(
                f"{name} is not on disk and draftline is offline: run `draftline pull` online first."
            )
        repo = hub.Repo.fetch(spec)
    except DraftlineError:
        # The cache holds only some of a repo's files, so it may resolve a name wrongly. It comes last.
        if source := _ready(hub.Repo.in_cache(spec), spec, preferred):
            return source
        raise
    return _in_repo(repo, spec, preferred)


def _ready(repos: Sequence[hub.Repo], spec: HubSpec, preferred: Sequence[str]) -> Source | None:
    for repo in repos:
        with suppress(InputError):
            if (source := _in_repo(repo, spec, preferred)).is_ready():
                return source
    return None


def _in_folder(spec: LocalFolder, preferred: Sequence[str]) -> Source:
    try:
        files = [path.name for path in spec.path.iterdir()]
    except OSError as error:
        raise InputError(f"The folder {spec.path} cannot be read ({brief(error)}): check it.") from None
    if weights := choose.safetensors(files):
        folder, quant = spec.path.resolve(), spec.quant or preferred[0]
        for read in ([*_METADATA_FILES, *weights], [*_METADATA_FILES, *weights, _SAMPLING_FILE]):
            target = store.location(f"local--{folder.name}", _version(folder, read), str(folder), quant)
            if target.exists():
                return Source(target)
        return _FolderConversion(target, folder, weights, quant)
    if choose.model_files(files):
        return Source(spec.path / choose.choose(files, spec.quant, preferred, str(spec.path))[0])
    raise InputError(f"The folder {spec.path} holds no .gguf or .safetensors file: give a model's folder.")


def _version(folder: Path, names: list[str]) -> str:
    """Any change to a file that the conversion reads makes a new version."""
    paths = [path for name in names if (path := folder / name).exists()]
    state = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    return hashlib.sha256(ascii((str(folder), state)).encode()).hexdigest()[:16]


def _in_repo(repo: hub.Repo, spec: HubSpec, preferred: Sequence[str]) -> Source:
    if spec.path and spec.path.lower().endswith(".gguf"):
        if spec.path in repo.files:
            return _Download(repo, choose.complete(spec.path, repo.files, repo.name))
        others = choose.model_files(repo.files)
        advice = suggestion(spec.path, others, "name the repo alone")
        raise InputError(f"{repo.name} has no file {spec.path}: {advice}")

    # A link to a folder narrows the choice. A link to any other file stands for the whole repo.
    inside = [name for name in repo.files if name.startswith(f"{spec.path}/")] if spec.path else []
    if spec.path and not inside and spec.path not in repo.files:
        raise InputError(f"{repo.name} has no {spec.path}: check the link, or name the repo alone.")
    if choose.model_files(inside or repo.files):
        return _Download(repo, choose.choose(inside or repo.files, spec.quant, preferred, repo.name))
    if choose.safetensors(repo.files) and not inside:
        if "config.json" not in repo.files:
            raise InputError(f"{repo.name} has no config.json, so it cannot be converted: use a GGUF repo.")
        quant = spec.quant or preferred[0]
        target = store.location(repo.name.replace("/", "--"), repo.commit, repo.name, quant)
        return Source(target) if target.exists() else _RepoConversion(target, repo, quant)
    where = f"{repo.name}/{spec.path}" if inside else repo.name
    raise InputError(f"{where} has no GGUF, and no safetensors to convert: choose a GGUF repo of the model.")
