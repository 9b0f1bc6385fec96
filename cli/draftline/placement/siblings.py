"""Chooses a known small model with the main model's vocabulary, for `--draft auto`."""

import re
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from draftline.backend.kernels.instruction_sets import cpu
from draftline.errors import WITHOUT_DRAFT, DraftlineError, InputError, RunError
from draftline.models import hub, sources
from draftline.models.header import Header
from draftline.models.vocabularies import compare
from draftline.placement.draft_quant import borrowing_pays, four_bits_win
from draftline.reporting import Reporter
from draftline.settings.schema import Settings
from draftline.storage import records

_FALLBACK = "Drafts will come from repeated text alone"


class Sibling(NamedTuple):
    eight_bits: str
    four_bits: str


def known_draft(main: Header) -> Sibling | None:
    family = _family_of(main)
    return Sibling(family["draft"], family["four-bits"]) if family else None


def _family_of(main: Header) -> dict[str, Any]:
    facts = {
        "architecture": main.architecture,
        "tokenizer": main.text("tokenizer.ggml.pre"),
        "name": f"{main.text('general.name')} {main.path.name}",
    }
    for family in _families():
        if all(re.search(family.get(fact, ""), value) for fact, value in facts.items()):
            return family
    return {}


def is_known(name: str) -> bool:
    """Whether this is the name of a sibling, as the draft of every bundled profile is."""
    return any(name in (family["draft"], family["four-bits"]) for family in _families())


def choose_draft(main: Header, settings: Settings, reporter: Reporter) -> sources.Source | None:
    """Returns a known sibling's source, or None. Its header is checked, so a bad match is not downloaded."""
    if (sibling := known_draft(main)) is None:
        reporter.note(
            f"{_FALLBACK}, as no small sibling of {main.path.name} is known: name one with --draft."
        )
        return None
    if (size := _family_of(main).get("borrowed-bytes")) and not borrowing_pays(
        main, size, settings, reporter
    ):
        reporter.note(
            f"{_FALLBACK}, as {sibling.eight_bits} has the same vocabulary but should cost more time here "
            "than it saves."
        )
        return None
    # The verdict is cached, so that a second run needs no network.
    model = main.path.name, main.weight_bytes, len(main.tokens)
    machine = cpu(), settings.threads, settings.instruction_set, settings.kernels, settings.gpu_layers
    record = records.path_for("siblings", sibling, model, machine, bool(settings.rpc))
    match records.read(record):
        case {"declined": str(note)}:
            reporter.note(note)
            return None
        case {"chosen": str(name)} if name in sibling:
            with suppress(DraftlineError):
                return _chosen(name, _find(name, settings), reporter)

    name = sibling.eight_bits
    try:
        source = _find(name, settings)
        draft = source.header(reporter)
    except DraftlineError as error:
        with suppress(DraftlineError):  # A run with other settings may have fetched only the smaller one.
            source = sources.find(sibling.four_bits, sources.DRAFT_QUANTS, offline=True)
            if not _objection(main, source.header(reporter)):
                return _chosen(sibling.four_bits, source, reporter)
        reporter.note(f"{WITHOUT_DRAFT} {error}")
        return None
    if objection := _objection(main, draft):
        reporter.note(note := f"{_FALLBACK}, as {name} does not suit. {objection}")
        records.write(record, {"declined": note})
        return None
    if four_bits_win(main, draft, settings, reporter):
        try:
            smaller = _find(sibling.four_bits, settings)
            compare(main, smaller.header(reporter))
            name, source = sibling.four_bits, smaller
        except DraftlineError as error:
            # A later run may be able to fetch it, so this verdict is not cached.
            if settings.offline or hub.offline_by_environment() or isinstance(error, RunError):
                return _chosen(name, source, reporter)
    records.write(record, {"chosen": name})
    return _chosen(name, source, reporter)


def on_disk(main: Header, reporter: Reporter) -> str | None:
    """Returns the name of a sibling that suits and needs no download."""
    damage = None
    if "borrowed-bytes" in _family_of(main):  # Only `auto` weighs up another family's model.
        return None
    for name in known_draft(main) or ():
        with suppress(DraftlineError):  # It is not on disk.
            source = sources.find(name, sources.DRAFT_QUANTS, offline=True)
            try:
                if not _objection(main, source.header(reporter)):
                    return name
            except DraftlineError as error:
                damage = error
    if damage:
        reporter.note(f"{WITHOUT_DRAFT} {damage}")
    return None


def _families() -> list[dict[str, Any]]:
    return [*tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))["family"]]


def _find(name: str, settings: Settings) -> sources.Source:
    return sources.find(name, sources.DRAFT_QUANTS, offline=settings.offline)


def _chosen(name: str, source: sources.Source, reporter: Reporter) -> sources.Source:
    reporter.note(f"--draft auto chose {name}.")
    return source


def _objection(main: Header, draft: Header) -> str | None:
    try:
        compare(main, draft)
    except InputError as error:
        return str(error)
    return f"{main.path.name} is not much larger." if 2 * draft.weight_bytes > main.weight_bytes else None
