"""Work out where a named model will come from, without fetching any weights."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from draftline.errors import InputError, brief, suggestion
from draftline.models import choose, hub
from draftline.models.convert.conversions import FolderConversion, RepoConversion, has_safetensors
from draftline.models.disk import Need
from draftline.models.header import Header, read_model, whole_model
from draftline.models.spec import HubSpec, LocalFile, LocalFolder, parse
from draftline.reporting import Reporter

MAIN_QUANTS = ("Q4_K_M", "Q8_0")
DRAFT_QUANTS = ("Q8_0", "Q4_K_M")


class Source(Protocol):
    def is_ready(self) -> bool:
        """Whether `fetch` can do without the network."""
        ...

    def header(self, reporter: Reporter) -> Header:
        """Returns the GGUF's header, or the one it will have once converted. No weights are fetched."""
        ...

    def needs(self, reporter: Reporter) -> list[Need]:
        """Returns the disk space that `fetch` will take. The list is empty if it has nothing to do."""
        ...

    def fetch(self, reporter: Reporter) -> Path:
        """Download or convert the model if need be. Returns the path of the GGUF, or of its first shard."""
        ...


@dataclass(frozen=True)
class _OnDisk:
    path: Path

    def is_ready(self) -> bool:
        return True

    def header(self, reporter: Reporter) -> Header:
        return read_model(self.path.absolute())

    def needs(self, reporter: Reporter) -> list[Need]:
        return []

    def fetch(self, reporter: Reporter) -> Path:
        return self.path.absolute()


@dataclass(frozen=True)
class _Download:
    repo: hub.Repo
    shards: list[str]

    def is_ready(self) -> bool:
        return all(map(self.repo.cached, self.shards))

    def header(self, reporter: Reporter) -> Header:
        return whole_model([self.repo.header(name) for name in self.shards])

    def needs(self, reporter: Reporter) -> list[Need]:
        return self.repo.need(self.shards)

    def fetch(self, reporter: Reporter) -> Path:
        return self.repo.download(self.shards, reporter)[0]


def find(name: str, preferred: Sequence[str], *, offline: bool) -> Source:
    """`preferred` lists the quants to take when the name has none."""
    spec = parse(name)
    if isinstance(spec, LocalFile):
        return _OnDisk(spec.path.with_name(choose.shards(spec.path.name)[0]))
    if isinstance(spec, LocalFolder):
        return _in_folder(spec, preferred)

    offline = offline or hub.offline_by_environment()
    # The cache holds only some of a repo's files, so it may resolve a name wrongly. It is the last resort.
    for repo in (*hub.Repo.remembered(spec), hub.Repo.in_cache(spec) if offline else None):
        try:
            if repo and (source := _in_repo(repo, spec, preferred)).is_ready():
                return source
        except InputError:
            continue
    if offline:
        raise InputError(
            f"{name} is not on disk and draftline is offline: run `draftline pull` online first."
        )
    return _in_repo(hub.Repo.fetch(spec), spec, preferred)


def heads_beside(main: Source) -> list[Source]:
    """Returns the files in a main model's repo or folder that are named as trained heads, best first."""
    if isinstance(main, _Download):
        return [_Download(main.repo, [name]) for name in choose.head_files(main.repo.files)]
    if not isinstance(main, _OnDisk):
        return []
    # A folder may hold many models, so a head's file name must contain the model's name.
    model = re.sub(r"[-._](?:UD-)?[^-.]+$", "", main.path.stem).lower()
    files = (path.name for path in main.path.absolute().parent.glob("*") if model in path.name.lower())
    return [_OnDisk(main.path.with_name(name)) for name in choose.head_files([*files])]


def _in_folder(spec: LocalFolder, preferred: Sequence[str]) -> Source:
    try:
        files = [path.name for path in spec.path.iterdir()]
    except OSError as error:
        raise InputError(f"The folder {spec.path} cannot be read ({brief(error)}): check it.") from None
    if has_safetensors(files):
        return FolderConversion(spec.path, files, spec.quant or preferred[0])
    if choose.model_files(files):
        return _OnDisk(spec.path / choose.choose(files, spec.quant, preferred, str(spec.path))[0])
    raise InputError(f"The folder {spec.path} holds no .gguf or .safetensors file: give a model's folder.")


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
    if has_safetensors(repo.files) and not inside:
        return RepoConversion(repo, spec.quant or preferred[0])
    where = f"{repo.name}/{spec.path}" if inside else repo.name
    raise InputError(f"{where} has no GGUF, and no safetensors to convert: choose a GGUF repo of the model.")
