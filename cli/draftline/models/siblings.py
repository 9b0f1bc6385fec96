"""`--draft auto`: a known small model of the main model's family."""

import hashlib
import re
import tomllib
from contextlib import suppress
from pathlib import Path

from draftline import folders
from draftline.errors import DraftlineError, InputError
from draftline.models import sources
from draftline.models.header import Header
from draftline.models.vocabularies import compare
from draftline.reporting import Reporter

_FALLBACK = "Drafts will come from repeated text alone"


def known_draft(main: Header) -> str | None:
    facts = {
        "architecture": main.architecture,
        "tokenizer": main.text("tokenizer.ggml.pre"),
        "name": f"{main.text('general.name')} {main.path.name}",
    }
    for family in tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))["family"]:
        if all(re.search(family.get(fact, ""), value) for fact, value in facts.items()):
            return str(family["draft"])
    return None


def choose_draft(main: Header, reporter: Reporter, *, offline: bool) -> sources.Source | None:
    """It is checked by its header, so one that will not do is never downloaded."""
    if (name := known_draft(main)) is None:
        reporter.note(
            f"{_FALLBACK}, as no small sibling of {main.path.name} is known: name one with --draft."
        )
        return None
    # So that a second run makes no request either, a sibling that does not suit is remembered.
    identity = repr((name, main.path.name, main.weight_bytes, len(main.array("tokenizer.ggml.tokens"))))
    record = folders.cache("listings") / "declined" / hashlib.sha256(identity.encode()).hexdigest()[:24]
    with suppress(OSError, ValueError):
        reporter.note(record.read_text(encoding="utf-8"))
        return None
    try:
        source = sources.find(name, sources.DRAFT_QUANTS, offline=offline)
        draft = source.header(reporter)
    except DraftlineError as error:
        reporter.note(f"{_FALLBACK}, as {name} cannot be had. {error}")
        return None
    if objection := _objection(main, draft):
        reporter.note(note := f"{_FALLBACK}, as {name} does not suit. {objection}")
        with suppress(OSError, ValueError):
            record.parent.mkdir(parents=True, exist_ok=True)
            record.write_text(note, encoding="utf-8")
        return None
    reporter.note(f"--draft auto chose {name}.")
    return source


def _objection(main: Header, draft: Header) -> str | None:
    try:
        compare(main, draft)
    except InputError as error:
        return str(error)
    return f"{main.path.name} is not much larger." if 2 * draft.weight_bytes > main.weight_bytes else None
