"""Gets the models that `draftline run` will need, while the set-up is at work on other things.

The first argument is `download`, which works without llama.cpp, or `convert`. The others are those of `run`.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import typer

from draftline.commands.app import app_for
from draftline.models import disk, sources
from draftline.reporting import Advance, Reporter
from draftline.settings.resolve import resolve
from draftline.settings.schema import OPTIONS, Settings


class _Lines(Reporter):
    """Prints a line for jobs.py at each further percent."""

    @contextmanager
    def progress(self, label: str, *, in_bytes: bool = False) -> Iterator[Advance]:
        shown = -1

        def advance(done: float, total: float | None) -> None:
            nonlocal shown
            if total and (percent := int(100 * done / total)) != shown:
                print(f"{label.partition('/')[0]} [{(shown := percent)}%]", flush=True)

        yield advance


def _settings(arguments: list[str]) -> Settings | None:
    commands: Any = typer.main.get_command(app_for(["run"]))
    given = commands.commands["run"].make_context("run", arguments).params
    flags = {name: value for name, value in given.items() if name in OPTIONS and value not in (None, (), [])}
    return None if given["resume"] else resolve(given["profile"], flags)


def _get(settings: Settings, stage: str) -> None:
    found = [sources.find(settings.model or "", sources.MAIN_QUANTS, offline=settings.offline)]
    # `auto` chooses by timing the kernels, which need llama.cpp.
    draft = settings.draft if settings.drafts_with("model") else None
    if draft and draft.strip().lower() not in ("auto", "self"):
        found.append(sources.find(draft, sources.DRAFT_QUANTS, offline=settings.offline))
    disk.check_room([need for source in found for need in source.needs(Reporter())])
    for source in found:
        (source.download if stage == "download" else source.fetch)(_Lines())


if __name__ == "__main__" and (chosen := _settings(sys.argv[2:])):
    _get(chosen, sys.argv[1])
