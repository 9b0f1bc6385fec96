"""Models to convert from safetensors, in a folder or a repo. Both implement `models.sources.Source`."""

import hashlib
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from draftline.errors import InputError
from draftline.models.convert import store
from draftline.models.disk import Need
from draftline.models.header import Header, read_model
from draftline.models.hub import Repo, fetched_mark
from draftline.reporting import Reporter

_METADATA_FILES = (
    *("config.json", "tokenizer.json", "tokenizer_config.json", "tokenizer.model"),
    *("chat_template.jinja", "chat_template.json"),
)


def has_safetensors(files: Collection[str]) -> bool:
    return bool(_weights(files))


class FolderConversion:
    def __init__(self, folder: Path, files: Collection[str], quant: str) -> None:
        self._folder, self._weights, self._quant = folder.resolve(), _weights(files), quant
        # Any change to a file that the conversion reads makes a new version.
        paths = [self._folder / name for name in (*_METADATA_FILES, *self._weights)]
        state = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.exists()]
        version = hashlib.sha256(ascii((str(self._folder), state)).encode()).hexdigest()[:16]
        self._target = store.location(f"local--{self._folder.name}", version, str(self._folder), quant)

    def is_ready(self) -> bool:
        return True

    def header(self, reporter: Reporter) -> Header:
        if self._target.exists():
            return read_model(self._target)
        return _predicted_header(self._folder, str(self._folder), self._quant, self._target)

    def needs(self, reporter: Reporter) -> list[Need]:
        if self._target.exists():
            return []
        sizes = [path.stat().st_size for name in self._weights if (path := self._folder / name).exists()]
        return [store.need(sum(sizes), self.header(reporter))]

    def fetch(self, reporter: Reporter) -> Path:
        if not self._target.exists():
            store.convert(self._folder, self._weights, str(self._folder), self._quant, self._target, reporter)
        return self._target


class RepoConversion:
    def __init__(self, repo: Repo, quant: str) -> None:
        if "config.json" not in repo.files:
            raise InputError(f"{repo.name} has no config.json, so it cannot be converted: use a GGUF repo.")
        self._repo, self._weights, self._quant = repo, _weights(repo.files), quant
        self._metadata = [name for name in _METADATA_FILES if name in repo.files]
        self._target = store.location(repo.name.replace("/", "--"), repo.commit, repo.name, quant)

    def is_ready(self) -> bool:
        return self._target.exists() or all(map(self._repo.cached, [*self._metadata, *self._weights]))

    def header(self, reporter: Reporter) -> Header:
        if self._target.exists():
            return read_model(self._target)
        folder = self._repo.download(self._metadata, reporter)[0].parent
        return _predicted_header(folder, self._repo.name, self._quant, self._target)

    def needs(self, reporter: Reporter) -> list[Need]:
        if self._target.exists():
            return []
        converting = store.need(sum(map(self._repo.size, self._weights)), self.header(reporter))
        return [*self._repo.need(self._weights), converting]

    def fetch(self, reporter: Reporter) -> Path:
        if not self._target.exists():
            if not all(map(self._repo.cached, self._weights)):
                with suppress(OSError):
                    mark = fetched_mark(self._repo.name, self._repo.commit)
                    mark.parent.mkdir(parents=True, exist_ok=True)
                    mark.touch()
            folder = self._repo.download([*self._metadata, *self._weights], reporter)[0].parent
            store.convert(folder, self._weights, self._repo.name, self._quant, self._target, reporter)
        return self._target


def _predicted_header(folder: Path, name: str, quant: str, target: Path) -> Header:
    from draftline.models.convert import llama  # Slow to import, and of no use once a model is converted.

    return llama.foresee(folder, name, quant, target)


def _weights(files: Collection[str]) -> list[str]:
    """Returns the top-level safetensors files. If there is a second copy, Transformers' names win."""
    found = sorted(name for name in files if name.endswith(".safetensors") and "/" not in name)
    return [name for name in found if name == "model.safetensors" or name.startswith("model-")] or found
