"""Lists the models on disk, and removes them."""

import os
import re
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import huggingface_hub as hf

from draftline.errors import InputError, RunError, suggestion
from draftline.models import choose, hub
from draftline.models.convert import store
from draftline.models.spec import HubSpec, parse
from draftline.storage import folders

_CACHES = {"prompt-cache": "prompts", "worker-cache": "worker"}
"""The folder of each cache, by the name that `models list` gives it."""


@dataclass(frozen=True)
class Entry:
    origin: str
    """The model's repo, or the local folder that it was converted from."""
    part: str
    """`:QUANT`, `/path/file.gguf` or `:safetensors`."""
    kind: str
    commit: str
    files: tuple[Path, ...]
    has_namesake: bool = False

    @property
    def spec(self) -> str:
        return f"{self.origin}@{self.commit[:8]}{self.part}" if self.has_namesake else self.origin + self.part

    @property
    def size(self) -> int:
        total = 0
        for path in (file for one in self.files for file in (one.iterdir() if one.is_dir() else [one])):
            with suppress(FileNotFoundError):  # Another command is at work in that folder.
                total += path.stat().st_size
        return total


def entries() -> list[Entry]:
    """List the GGUFs in Hugging Face's cache, our conversions and their safetensors, and our caches.

    Unfinished downloads and conversions are listed too.
    """
    found = [*_ours(), *_downloaded()]
    counts = Counter(entry.spec for entry in found)
    return sorted(
        (replace(one, has_namesake=counts[one.spec] > 1) for one in found), key=lambda one: one.spec
    )


def matching(name: str) -> list[Entry]:
    """Find entries by a name from `models list`, or one that `--model` takes.

    A bare repo name matches everything that is kept from that repo. An empty cache has no entries.
    """
    every = entries()
    if (found := [entry for entry in every if _is_named(entry, name)]) or name in _CACHES:
        return found
    hint = suggestion(name, (entry.spec for entry in every), "see `draftline models list`")
    if of_repo := [entry.spec for entry in every if _is_named(entry, name.partition(":")[0])]:
        hint = f"did you mean {' or '.join(of_repo)}?"
    elif not every:
        hint = "there are none."
    raise InputError(f"{name} is not among the models that draftline keeps: {hint}")


def remove(entry: Entry) -> None:
    match entry.kind:
        case "cache":
            shutil.rmtree(entry.files[0])
        case "partial":
            entry.files[0].unlink()
        case "converted" | "unfinished":
            store.remove(entry.files[0])
        case _:
            _remove_download(entry)


def _remove_download(entry: Entry) -> None:
    # Only huggingface_hub knows which blobs other snapshots, and other repos, share.
    cache = hf.scan_cache_dir(hf.constants.HF_HUB_CACHE)
    wanted = {path.parent.resolve() / path.name for path in entry.files}
    files = [file for repo in cache.repos for revision in repo.revisions for file in revision.files]
    cache.delete_files(*(file for file in files if file.file_path in wanted)).execute()
    if left := [path for path in entry.files if path.exists()]:
        raise RunError(f"{left[0]} could not be deleted: see what `hf cache ls` says of its repo.")


def _ours() -> Iterator[Entry]:
    # An unfinished conversion is the work folder of one that was killed, or is running now.
    for kind, ending in (("converted", "gguf"), ("unfinished", "partial")):
        for path in folders.cache("models").glob(f"*/*/*.{ending}"):
            quant = path.stem.rpartition("-")[2]
            yield Entry(store.origin_of(path), f":{quant}", kind, path.parent.name, (path,))
    for name, folder_name in _CACHES.items():
        if any((folder := folders.cache(folder_name)).glob("*")):
            yield Entry(name, "", "cache", "", (folder,))


def _downloaded() -> Iterator[Entry]:
    for repo, name, part in hub.parts():
        yield Entry(repo, f"/{name}", "partial", part.name, (part,))
    for repo, snapshot in hub.in_each_repo("snapshots/*"):
        names = hub.files_in(snapshot)
        for first in {choose.shards(name)[0] for name in choose.model_files(names)}:
            shards = tuple(snapshot / name for name in choose.shards(first) if name in names)
            yield Entry(repo, f"/{first}", "downloaded", snapshot.name, shards)
        # Another program's safetensors are not ours to list.
        weights = tuple(snapshot / name for name in names if name.endswith(".safetensors"))
        if weights and hub.fetched_mark(repo, snapshot.name).exists():
            yield Entry(repo, ":safetensors", "source", snapshot.name, weights)


def _is_named(entry: Entry, name: str) -> bool:
    if name.lower() == entry.spec.lower() or Path(name).absolute() in entry.files:
        return True
    if Path(entry.origin).is_absolute():  # The folder may be gone.
        folder = re.sub(rf"(?i){re.escape(entry.part)}$", "", name)
        return os.path.realpath(os.path.expanduser(folder)) == entry.origin  # noqa: PTH111 (It never raises.)
    try:
        spec = parse(name)
    except InputError:
        return False
    if not isinstance(spec, HubSpec) or spec.repo.lower() != entry.origin.lower():
        return False
    if "@" in name or spec.revision != "main":
        commits = [spec.revision, *(repo.commit for repo in hub.Repo.remembered(spec))]
        if not any(len(commit) >= 7 and entry.commit.startswith(commit) for commit in commits):
            return False
    if spec.path:
        return entry.part[1:] in choose.shards(spec.path)
    return not spec.quant or choose.has_quant(entry.part, spec.quant)
