"""Choose one model's files from a listing of a repo or folder."""

import re
from collections.abc import Collection, Sequence
from pathlib import PurePosixPath

from draftline.errors import InputError

_SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
# Some GGUFs only accompany a model: projectors, importance matrices and trained heads. A head's file name
# starts with its kind, or it lies in a folder named for its kind.
_HEADS = "mtp|dflash|eagle3|dspark"
_HEAD = re.compile(rf"(?:^|/)({_HEADS})(?:/|-[^/]*$)", re.IGNORECASE)
_COMPANION = re.compile(r"mmproj[^/]*$|(?:^|/)imatrix[^/]*$", re.IGNORECASE)
_IMATRIX = re.compile(r"[-_.]imatrix\.gguf$", re.IGNORECASE)
_QUANT = re.compile(r"(?<![A-Z0-9])(?:[IT]?Q\d(?:_[A-Z0-9]{1,3})*|B?F(?:16|32)|FP16|MXFP4)(?![A-Z0-9])")


def model_files(files: Collection[str]) -> list[str]:
    """Returns the GGUFs that hold a model or a shard of one."""
    ggufs = (name for name in files if name.lower().endswith(".gguf"))
    return sorted(name for name in ggufs if not _is_companion(name))


def safetensors(files: Collection[str]) -> list[str]:
    """Returns the top-level safetensors files. If there is a second copy, Transformers' names win."""
    found = sorted(name for name in files if name.endswith(".safetensors") and "/" not in name)
    return [name for name in found if name == "model.safetensors" or name.startswith("model-")] or found


def head_files(files: Collection[str]) -> list[str]:
    """Returns the GGUFs that are named as trained heads, best first.

    MTP comes first, as it tends to be right most often. Within a kind, Q8_0 comes first.
    """
    found = {name: kind for name in files if name.lower().endswith(".gguf") and (kind := _HEAD.search(name))}
    kinds = _HEADS.split("|")
    return sorted(
        found, key=lambda name: (kinds.index(found[name][1].lower()), _quant_of(name) != "Q8_0", name)
    )


def _is_companion(name: str) -> bool:
    """Whether a GGUF only accompanies a model.

    `x-imatrix.gguf` is an importance matrix, but `x-Q4_K_M-imatrix.gguf` is a model that was made with one.
    """
    quant = _quant_of(PurePosixPath(name).name) or ""
    is_imatrix = _IMATRIX.search(name) and "Q" not in quant and quant != "MXFP4"
    return bool(is_imatrix or _COMPANION.search(name) or _HEAD.search(name))


def choose(files: Collection[str], quant: str | None, preferred: Sequence[str], where: str) -> list[str]:
    """Returns the shards of the model in `quant`, or without one, in the first `preferred` quant on offer."""
    models = sorted({shards(name)[0] for name in model_files(files)})
    for wanted in [quant] if quant else preferred:
        if matches := [name for name in models if has_quant(name, wanted)]:
            return complete(_only(matches, wanted, where), files, where)
    if not quant and len(models) == 1:
        return complete(models[0], files, where)
    offered = sorted({_quant_of(name) or name for name in models})
    raise InputError(
        f"{where} has no {quant or ' or '.join(preferred)} file: name one of {', '.join(offered)}."
    )


def shards(name: str) -> list[str]:
    """Returns, in order, the name of every shard of the model that `name` belongs to."""
    found = _SHARD.search(name)
    if not found or not int(found[2]):
        return [name]
    start, end = found.span(1)
    return [f"{name[:start]}{number:05}{name[end:]}" for number in range(1, int(found[2]) + 1)]


def complete(name: str, files: Collection[str], where: str) -> list[str]:
    wanted = shards(name)
    for shard in wanted:
        if shard not in files:
            raise InputError(f"{where} lacks the shard {shard}: choose another quant, or another source.")
    return wanted


def has_quant(name: str, quant: str) -> bool:
    # The quant must match as a whole word: F16 is not BF16, and Q4_0 is not Q4_0_4_4.
    if _QUANT.fullmatch(quant):
        return _quant_of(name) == _quant_of(quant)
    return bool(re.search(rf"(?<![A-Z0-9]){re.escape(quant)}(?![A-Z0-9_])", name.upper()))


def _quant_of(name: str) -> str | None:
    found = _QUANT.findall(name.upper())
    return found[-1].replace("FP16", "F16") if found else None


def _only(matches: list[str], quant: str, where: str) -> str:
    """Pick the shortest name if every other name only adds words to it, and raise otherwise.

    Some repos offer a model both whole and split, or beside a variant with a longer name.
    """
    stems = {name: _SHARD.sub("", PurePosixPath(name).name) for name in matches}
    best = min(matches, key=lambda name: (len(stems[name]), len(name)))
    words = {name: set(re.split(r"[-.]", stem.lower())) for name, stem in stems.items()}
    if all(words[best] <= others for others in words.values()):
        return best
    raise InputError(f"{where} has several {quant} models: name one file of {', '.join(matches)}.")
