"""Notes for a command line that is valid, but likely means something else to someone used to another tool."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from draftline.reporting import Reporter
from draftline.settings import profiles
from draftline.settings.schema import Settings


def note_flags(flags: Mapping[str, object], reporter: Reporter) -> None:
    if (system := str(flags.get("system", ""))).removeprefix("-").isdecimal():
        reporter.note(
            f'-s is the system prompt here, which is now "{system}". For a seed, use --seed {system}.'
        )
    if (draft := str(flags.get("draft", ""))).isdecimal() and len(draft) < 9 and not Path(draft).exists():
        reporter.note(
            f"--draft names the draft model here. For drafts of {draft} tokens, use --draft-max {draft}."
        )


def note_prompt(
    words: Sequence[str],
    profile: str | None,
    flags: Mapping[str, object],
    settings: Settings,
    reporter: Reporter,
) -> None:
    if len(words) > 1 and profile is None and "model" not in flags:
        flag = (
            "-P" if words[0].lower() in profiles.available() else "-m" if words[0].endswith(".gguf") else None
        )
        if flag:
            reporter.note(
                f"{words[0]} is read as part of the prompt. To run that model, use {flag} {words[0]}."
            )
    if settings.raw and "\\n" in (text := str(flags.get("prompt", ""))) and "\n" not in text:
        reporter.note("The prompt's \\n stays a backslash and an n. For a line break, add -e.")


def with_open_draft(settings: Settings, profile: str | None, flags: Mapping[str, object]) -> Settings:
    """`-m` alone says nothing about a draft, so one that is on disk may be used."""
    is_silent = profile is None and "model" in flags and flags.keys().isdisjoint(("draft", "model_draft"))
    return replace(settings, is_draft_open=is_silent)
