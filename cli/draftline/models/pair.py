"""Get a main model and its draft onto the disk, and check that they speak the same tokens."""

from dataclasses import dataclass

from gguf import TokenType

from draftline.errors import InputError
from draftline.models import sources
from draftline.models.header import Header, read_model
from draftline.reporting import Reporter
from draftline.settings.schema import Settings


@dataclass(frozen=True)
class Pair:
    main: Header
    draft: Header | None


def fetch_pair(settings: Settings, reporter: Reporter, *, with_draft: bool) -> Pair:
    """Both names are checked before any weights are fetched."""
    wanted = [(settings.model or "", sources.MAIN_QUANTS)]
    if with_draft and settings.draft is not None:
        if settings.draft.strip().lower() == "auto":
            raise InputError("--draft auto is not available yet: name a draft model, or none.")
        wanted.append((settings.draft, sources.DRAFT_QUANTS))
    found = [sources.find(name, quants, offline=settings.offline) for name, quants in wanted]
    for source in found:
        source.check(reporter)
    main, *drafts = (read_model(source.fetch(reporter)) for source in found)
    for draft in drafts:
        _check_vocabularies(main, draft, reporter)
        if draft.weight_bytes > main.weight_bytes:
            reporter.note("The draft model is larger than the main one: are --model and --draft swapped?")
    return Pair(main, drafts[0] if drafts else None)


def _check_vocabularies(main: Header, draft: Header, reporter: Reporter) -> None:
    """Ordinary tokens must match. Padding and special tokens may differ: they only cost a few guesses."""
    ours, theirs = (header.array("tokenizer.ggml.tokens") for header in (main, draft))
    differing = [token for token, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b]
    for token in differing:
        if _kind(main, token) == _kind(draft, token) == TokenType.NORMAL:
            raise InputError(
                f"{draft.path.name} cannot draft for {main.path.name}, because token {token} is "
                f"{_shown(theirs[token])} in one and {_shown(ours[token])} in the other: "
                "choose a draft from the main model's family, or --draft none."
            )
    renamed = [
        token for token in differing if TokenType.UNUSED not in (_kind(main, token), _kind(draft, token))
    ]
    if renamed:
        reporter.note(
            f"The two models name {len(renamed)} special tokens differently; the answer is unaffected."
        )


def _kind(header: Header, token: int) -> object:
    kinds = header.array("tokenizer.ggml.token_type")
    return kinds[token] if token < len(kinds) else TokenType.NORMAL


def _shown(piece: object) -> str:
    return repr(piece.decode(errors="replace") if isinstance(piece, bytes) else piece)
