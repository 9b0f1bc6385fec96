"""Get a main model and its draft onto the disk. Whatever can be checked is checked before any download."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from draftline.errors import DraftlineError, InputError
from draftline.models import disk, heads, hub, sources, vocabularies
from draftline.models.adapters import check_adapter
from draftline.models.header import Header, read_model
from draftline.placement import memory, siblings
from draftline.reporting import Reporter
from draftline.settings.schema import Settings
from draftline.text.sizes import size


@dataclass(frozen=True)
class Pair:
    main: Header
    draft: Header | None = None

    @property
    def head(self) -> heads.Kind | None:
        if self.draft is None or self.draft.part == "self":
            return None
        return "MTP" if self.draft.part else heads.kind_of(self.draft)


class Found(NamedTuple):
    """Where a pair will come from."""

    sources: list[sources.Source]
    """The main model's source, and then the draft's if it has a file of its own."""
    part: Literal["MTP", "self"] | None = None

    def pair(self, reporter: Reporter) -> Pair:
        return self.pair_of([source.header(reporter) for source in self.sources])

    def pair_of(self, headers: list[Header]) -> Pair:
        main = headers[0]
        if kind := heads.kind_of(main):
            raise InputError(
                f"{main.path} is a {kind} head, not a model: give it with --draft, beside its model."
            )
        if self.part:
            return Pair(
                main, heads.inside(main) if self.part == "MTP" else replace(main, matrices={}, part="self")
            )
        return Pair(*headers)


def find_pair(settings: Settings, reporter: Reporter, *, with_draft: bool) -> Found:
    """Resolves the names of the main model and the draft, without fetching any weights."""
    main = sources.find(settings.model or "", sources.MAIN_QUANTS, offline=settings.offline)
    if not with_draft or settings.draft is None:
        return Found([main])
    if (word := settings.draft.strip().lower()) == "self":
        return Found([main], "self")
    if word != "auto":
        draft = sources.find(settings.draft, sources.DRAFT_QUANTS, offline=settings.offline)
        is_own_head = draft == main and heads.can_use_own(main.header(reporter))
        return Found([main], "MTP") if is_own_head else Found([main, draft])
    if heads.can_use_own(header := main.header(reporter)):
        reporter.note(f"--draft auto chose the MTP head inside {header.path.name}.")
        return Found([main], "MTP")
    chosen = _head_beside(main, settings, reporter) or siblings.choose_draft(header, settings, reporter)
    return Found([main, chosen] if chosen else [main])


def fetch_pair(settings: Settings, reporter: Reporter, *, with_draft: bool) -> Pair:
    found = find_pair(settings, reporter, with_draft=with_draft)
    pair = found.pair(reporter)
    for adapter in settings.lora:
        check_adapter(adapter, pair.main)
    for note in pair_notes(pair):
        reporter.note(note)
    if not (needs := [need for source in found.sources for need in source.needs(reporter)]):
        return pair
    disk.check_room(needs)
    weights = sum(header.weight_bytes for header in (pair.main, pair.draft) if header)
    if weights > memory.total() and not settings.rpc:
        reporter.note(f"These are {size(weights)} of weights, for {size(memory.total())} of memory.")
    return found.pair_of([read_model(source.fetch(reporter)) for source in found.sources])


def with_draft_on_disk(settings: Settings, reporter: Reporter) -> Settings:
    """If no draft was specified, picks the model's own head, or a known sibling that is already on disk.

    That is done only where drafts cannot change the text.
    """
    if not (settings.is_draft_open and settings.drafts_with("model") and settings.accept == "exact"):
        return settings
    main = sources.find(settings.model or "", sources.MAIN_QUANTS, offline=settings.offline).header(reporter)
    if heads.can_use_own(main):
        return replace(settings, draft="auto", is_draft_open=False)
    if not (name := siblings.on_disk(main, reporter)):
        return settings
    reporter.note(f"Drafting with {name}, which is on disk. To do without, add -md none.")
    return replace(settings, draft=name, is_draft_open=False)


def note_no_draft(settings: Settings, reporter: Reporter) -> None:
    """Suggests `-md auto` if no draft is in use. `settings` must come from `with_draft_on_disk`."""
    if settings.is_draft_open and settings.stats and settings.drafts_with("model"):
        reporter.note("No draft model is in use. Add -md auto to look for one, which may be much faster.")


def pair_notes(pair: Pair) -> list[str]:
    """Returns warnings about how well the draft suits the main model. Raises if it cannot work."""
    if pair.draft is None or pair.draft.part:
        return []
    if pair.head:
        heads.check_fit(pair.main, pair.draft, pair.head)
        vocabularies.compare(pair.main, pair.draft)
        return []
    if vocabularies.are_alike(pair.main, pair.draft):
        notes = [vocabularies.compare(pair.main, pair.draft)]
    else:
        notes = [
            f"{pair.draft.path.name} has another vocabulary, so it drafts through text, and is right less "
            "often than one of the main model's family would be."
        ]
    if pair.draft.weight_bytes > pair.main.weight_bytes:
        notes.append("The draft model is larger than the main one: are --model and --draft swapped?")
    return [note for note in notes if note]


def _head_beside(main: sources.Source, settings: Settings, reporter: Reporter) -> sources.Source | None:
    """Finds a trained head beside the model. One on disk is tried first, so a second run stays offline."""
    is_offline = settings.offline or hub.offline_by_environment()
    for source in sorted(sources.heads_beside(main), key=lambda source: not source.is_ready()):
        with suppress(DraftlineError):
            if source.is_ready() or not is_offline:
                pair = Pair(main.header(reporter), head := source.header(reporter))
                if pair.head and not pair_notes(pair):
                    reporter.note(f"--draft auto chose the {pair.head} head {head.path.name}.")
                    return source
    return None
