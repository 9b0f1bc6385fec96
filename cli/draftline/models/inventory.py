"""The models on disk, and removing them."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import constants as hf_constants

from draftline import folders
from draftline.errors import InputError, nearest
from draftline.models import choose, hub
from draftline.models.spec import HubSpec, LocalFolder, parse


@dataclass(frozen=True)
class Entry:
    spec: str
    kind: str
    origin: str
    """The repo, or the name of the folder that it was converted from."""
    commit: str
    files: tuple[Path, ...]

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.files)


def entries() -> list[Entry]:
    """Every GGUF in Hugging Face's cache, our conversions, and the safetensors that those were made from."""
    converted = list(_converted())
    return sorted(
        [*converted, *_downloaded({entry.origin for entry in converted})], key=lambda entry: entry.spec
    )


def matching(name: str) -> list[Entry]:
    """By a name from the list, or any that `--model` takes. A repo stands for all that is kept of it."""
    every = entries()
    if found := [entry for entry in every if _is_named(entry, name)]:
        return found
    hint = f"did you mean {nearest(name, (entry.spec for entry in every))}?" if every else "there are none."
    raise InputError(f"{name} is not among the models that draftline keeps: {hint}")


def remove(entry: Entry) -> None:
    for path in entry.files:
        blob, repo = path.resolve(), next((up.parent for up in path.parents if up.name == "snapshots"), None)
        path.unlink()
        # A blob is shared by every snapshot, and every name, with the same content.
        if (
            repo
            and blob.parent == (repo / "blobs").resolve()
            and not any(link.resolve() == blob for link in repo.glob("snapshots/**/*"))
        ):
            blob.unlink()
        if entry.kind == "converted":
            with suppress(OSError):
                path.with_suffix(".lock").unlink(missing_ok=True)
                path.parent.rmdir()
                path.parent.parent.rmdir()


def _converted() -> Iterator[Entry]:
    for path in folders.cache("models").glob("*/*/*.gguf"):
        origin = (
            path.parts[-3]
            .removeprefix("local--")
            .replace("--", "/", not path.parts[-3].startswith("local--"))
        )
        yield Entry(
            f"{origin}:{path.stem.rpartition('-')[2]}", "converted", origin, path.parent.name, (path,)
        )


def _downloaded(converted: set[str]) -> Iterator[Entry]:
    for snapshot in Path(hf_constants.HF_HUB_CACHE).glob("models--*/snapshots/*"):
        repo = snapshot.parts[-3].removeprefix("models--").replace("--", "/", 1)
        names = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]
        for first in {choose.shards(name)[0] for name in choose.model_files(names)}:
            shards = tuple(snapshot / name for name in choose.shards(first) if name in names)
            yield Entry(f"{repo}/{first}", "downloaded", repo, snapshot.name, shards)
        # Another program's safetensors are not ours to list.
        weights = tuple(snapshot / name for name in names if name.endswith(".safetensors"))
        if weights and (repo in converted or hub.Repo.remembered(HubSpec(repo))):
            yield Entry(f"{repo}:safetensors", "source", repo, snapshot.name, weights)


def _is_named(entry: Entry, name: str) -> bool:
    if name.lower() in (entry.spec.lower(), entry.origin.lower()) or Path(name).absolute() in entry.files:
        return True
    try:
        spec = parse(name)
    except InputError:
        return False
    if isinstance(spec, LocalFolder):
        return entry.origin == spec.path.resolve().name and (
            not spec.quant or entry.spec.endswith(f":{spec.quant}")
        )
    if not isinstance(spec, HubSpec) or spec.repo.lower() != entry.origin.lower():
        return False
    commits = [spec.revision, *(repo.commit for repo in hub.Repo.remembered(spec))]
    return (
        (spec.revision == "main" or entry.commit in commits)
        and (not spec.path or entry.spec == f"{entry.origin}/{choose.shards(spec.path)[0]}")
        and (not spec.quant or (entry.kind != "source" and choose.has_quant(entry.files[0].name, spec.quant)))
    )
