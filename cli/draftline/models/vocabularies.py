"""Check whether two models have the same vocabulary."""

from collections.abc import Sequence
from typing import Any

from draftline.errors import InputError
from draftline.models.header import Header, Strings

_NORMAL, _UNUSED = 1, 5  # GGUF's numbers for these types of token.


def compare(main: Header, draft: Header) -> str | None:
    """Raises if ordinary tokens differ. Returns a note if special tokens do, and ignores padding."""
    ours, theirs = main.tokens, draft.tokens
    differing = _differing(ours, theirs)
    kinds = [(_kind(main, token), _kind(draft, token)) for token in differing]
    if (_NORMAL, _NORMAL) in kinds:
        first = differing[kinds.index((_NORMAL, _NORMAL))]
        raise InputError(
            f"{draft.path.name} cannot draft for {main.path.name}, because token {first} is "
            f"{_shown(theirs[first])} in one and {_shown(ours[first])} in the other: "
            "choose a draft from the main model's family, or --draft none."
        )
    renamed = sum(_UNUSED not in pair for pair in kinds)
    differences = [f"name {renamed} special tokens differently"] if renamed else []
    for role in ("bos", "eos"):
        one, other = (header.metadata.get(f"tokenizer.ggml.{role}_token_id") for header in (main, draft))
        if one != other:
            differences.append(f"have {role.upper()} ids {one} and {other}")
    return f"The two models {' and '.join(differences)}; the answer is unaffected." if differences else None


def are_alike(main: Header, draft: Header) -> bool:
    try:
        compare(main, draft)
    except InputError:
        return False
    return True


def _differing(ours: Sequence[Any], theirs: Sequence[Any]) -> list[int]:
    if isinstance(ours, Strings) and isinstance(theirs, Strings):
        # Usually one vocabulary is the other plus padding, which the raw bytes show without splitting them.
        shorter, longer = sorted((ours.stored, theirs.stored), key=len)
        if longer.startswith(shorter):
            return []
    return [token for token, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b]


def _kind(header: Header, token: int) -> object:
    kinds = header.array("tokenizer.ggml.token_type")
    return kinds[token] if token < len(kinds) else _NORMAL


def _shown(piece: object) -> str:
    return repr(piece.decode(errors="replace") if isinstance(piece, bytes) else piece)
