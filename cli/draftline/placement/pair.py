"""Get a main model and its draft onto the disk. Whatever can be checked is checked before any download."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

from draftline.errors import WITHOUT_DRAFT, DraftlineError, InputError, NotFetchedError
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
    files: tuple[sources.Source, ...] = ()
    """Until they are fetched: the main model's source, and then the draft's if it has a file of its own."""
    draft_failure: str = ""
    """Why there is no draft, if one was dropped."""

    @property
    def head(self) -> heads.Kind | None:
        if self.draft is None or self.draft.part == "self":
            return None
        return "MTP" if self.draft.part else heads.kind_of(self.draft)


def find_main(settings: Settings, reporter: Reporter) -> Pair:
    """Resolves the main model's name and reads its header, without fetching any weights."""
    source = sources.find(settings.model or "", sources.MAIN_QUANTS, offline=settings.offline)
    if kind := heads.kind_of(main := source.header(reporter)):
        raise InputError(
            f"{main.path} is a trained head ({kind}), not a model: give it with --draft, beside its model."
        )
    return Pair(main, None, (source,))


def add_draft(alone: Pair, settings: Settings, reporter: Reporter) -> Pair:
    """Does for the draft what `find_main` has done for the main model."""
    if settings.draft is None:
        return alone
    main, word = alone.main, settings.draft.strip().lower()
    draft: sources.Source | None
    if word == "self":
        return replace(alone, draft=_part_of(main, "self"))
    if word != "auto":
        draft = sources.find(settings.draft, sources.DRAFT_QUANTS, offline=settings.offline)
    elif heads.can_use_own(main):
        reporter.note(f"--draft auto chose the MTP head inside {main.path.name}.")
        draft = alone.files[0]
    else:
        draft = _head_beside(alone, settings, reporter) or siblings.choose_draft(main, settings, reporter)
    if draft and draft.path == alone.files[0].path and heads.can_use_own(main):
        return replace(alone, draft=_part_of(main, "MTP"))
    return Pair(main, draft.header(reporter), (*alone.files, draft)) if draft else alone


def fetch_pair(settings: Settings, reporter: Reporter, *, with_draft: bool) -> Pair:
    """Any failure of the draft is an error."""
    return _fetch(settings, reporter, with_draft=with_draft, may_fetch=True)


def pair_to_load(settings: Settings, reporter: Reporter, *, may_fetch: bool = True) -> Pair:
    """Returns what an engine needs at its start. A draft that fails is dropped, if draftline chose it.

    Without `may_fetch`, it raises `NotFetchedError` rather than download or convert any weights.
    """
    with_draft = settings.drafts_with("model")
    return _fetch(settings, reporter, with_draft=with_draft, may_fetch=may_fetch, may_drop=True)


def dropped_draft(error: DraftlineError, settings: Settings, reporter: Reporter) -> str:
    """Turns a draft's failure into a note, and returns its cause. A draft that the user named must work."""
    name = (settings.draft or "").strip()
    if settings.is_draft_required or not (name.lower() == "auto" or siblings.is_known(name)):
        raise error
    reporter.note(f"{WITHOUT_DRAFT} {error}")
    return str(error)


def _fetch(
    settings: Settings, reporter: Reporter, *, with_draft: bool, may_fetch: bool, may_drop: bool = False
) -> Pair:
    def without_draft(pair: Pair, error: DraftlineError) -> Pair:
        if not may_drop:
            raise error
        return replace(pair, draft=None, draft_failure=dropped_draft(error, settings, reporter))

    pair = find_main(settings, reporter)
    for adapter in settings.lora:
        check_adapter(adapter, pair.main)
    needs = pair.files[0].needs(reporter)
    try:
        found = add_draft(pair, settings, reporter) if with_draft else pair
        for note in pair_notes(found):
            reporter.note(note)
        needs += [need for source in found.files[1:] for need in source.needs(reporter)]
        pair = found
    except DraftlineError as error:
        pair = without_draft(pair, error)
    # Another command may have finished a download since its header was read from the Hub.
    headers = zip((pair.main, pair.draft), pair.files, strict=False)
    if not needs and all(header and header.path == source.path for header, source in headers):
        return pair
    if not may_fetch:
        raise NotFetchedError(f"{settings.model} or its draft is not on disk: run `draftline pull` first.")
    disk.check_room(needs)
    weights = sum(header.weight_bytes for header in (pair.main, pair.draft) if header)
    if weights > memory.total() and not settings.rpc:
        reporter.note(f"These are {size(weights)} of weights, for {size(memory.total())} of memory.")
    fetched = Pair(read_model(pair.files[0].fetch(reporter)), draft_failure=pair.draft_failure)
    if pair.draft is None:
        return fetched
    if pair.draft.part:
        return replace(fetched, draft=_part_of(fetched.main, pair.draft.part))
    try:
        return replace(fetched, draft=read_model(pair.files[1].fetch(reporter)))
    except DraftlineError as error:
        return without_draft(fetched, error)


def with_draft_on_disk(settings: Settings, reporter: Reporter) -> Settings:
    """If no draft was specified, picks the model's own head, or a known sibling that is already on disk.

    That is done only where drafts cannot change the text.
    """
    if not (settings.is_draft_open and settings.drafts_with("model") and settings.accept == "exact"):
        return settings
    if heads.can_use_own(main := find_main(settings, reporter).main):
        return replace(settings, draft="auto", is_draft_open=False)
    if not (name := siblings.on_disk(main, reporter)):
        return settings
    reporter.note(f"Drafting with {name}, which is on disk. To do without, add -md none.")
    return replace(settings, draft=name, is_draft_open=False)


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


def _part_of(main: Header, part: Literal["MTP", "self"]) -> Header:
    return heads.inside(main) if part == "MTP" else replace(main, matrices={}, part="self")


def _head_beside(alone: Pair, settings: Settings, reporter: Reporter) -> sources.Source | None:
    """Finds a trained head beside the model. One on disk is tried first, so a second run stays offline."""
    is_offline = settings.offline or hub.offline_by_environment()
    for source in sorted(alone.files[0].heads_beside(), key=lambda source: not source.is_ready()):
        if is_offline and not source.is_ready():
            break
        try:
            pair = Pair(alone.main, source.header(reporter))
        except DraftlineError as error:
            reporter.note(f"Going on without the head {source.path.name}. {error}")
            continue
        with suppress(InputError):  # It was made for another model.
            if pair.head and not pair_notes(pair):
                reporter.note(f"--draft auto chose the {pair.head} head {source.path.name}.")
                return source
    return None
