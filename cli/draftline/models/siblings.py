"""`--draft auto`: a known small model of the main model's family."""

import re
import tomllib
from pathlib import Path

from draftline.errors import DraftlineError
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
    try:
        source = sources.find(name, sources.DRAFT_QUANTS, offline=offline)
        compare(main, draft := source.header(reporter))
    except DraftlineError as error:
        reporter.note(f"{_FALLBACK}, as {name} cannot be used. {error}")
        return None
    if 2 * draft.weight_bytes > main.weight_bytes:
        reporter.note(f"{_FALLBACK}, as {main.path.name} is not much larger than its sibling {name}.")
        return None
    reporter.note(f"--draft auto chose {name}.")
    return source
