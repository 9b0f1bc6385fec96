"""Get a main model and its draft onto the disk, having refused first whatever can be."""

from dataclasses import dataclass

from draftline.models import disk, sources, vocabularies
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


def find_pair(settings: Settings, reporter: Reporter, *, with_draft: bool) -> list[sources.Source]:
    """Where the main model and any draft will come from. No weights are fetched."""
    main = sources.find(settings.model or "", sources.MAIN_QUANTS, offline=settings.offline)
    if not with_draft or settings.draft is None:
        return [main]
    if settings.draft.strip().lower() != "auto":
        return [main, sources.find(settings.draft, sources.DRAFT_QUANTS, offline=settings.offline)]
    draft = siblings.choose_draft(main.header(reporter), settings, reporter)
    return [main, draft] if draft else [main]


def fetch_pair(settings: Settings, reporter: Reporter, *, with_draft: bool) -> Pair:
    found = find_pair(settings, reporter, with_draft=with_draft)
    pair = Pair(*(source.header(reporter) for source in found))
    for adapter in settings.lora:
        check_adapter(adapter, pair.main)
    for note in pair_notes(pair):
        reporter.note(note)
    if not (needs := [need for source in found for need in source.needs(reporter)]):
        return pair
    disk.check_room(needs)
    weights = sum(header.weight_bytes for header in (pair.main, pair.draft) if header)
    if weights > memory.total() and not settings.rpc:
        reporter.note(f"These are {size(weights)} of weights, for {size(memory.total())} of memory.")
    return Pair(*(read_model(source.fetch(reporter)) for source in found))


def pair_notes(pair: Pair) -> list[str]:
    if pair.draft is None:
        return []
    notes = [vocabularies.compare(pair.main, pair.draft)]
    if pair.draft.weight_bytes > pair.main.weight_bytes:
        notes.append("The draft model is larger than the main one: are --model and --draft swapped?")
    return [note for note in notes if note]
