"""`draftline run`."""

from typing import Annotated

import typer

from draftline.commands.options import for_engine, with_options
from draftline.errors import InputError


@with_options()
def run(
    profile: str | None,
    flags: dict[str, object],
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="PROMPT", help="Comes after any piped input.", show_default=False),
    ] = None,
) -> None:
    """Answer one prompt, streamed.

    \b
    draftline run "Why is the sky blue?"
    git diff | draftline run "Describe this change" --temp 0
    draftline run -m main.gguf -md draft.gguf --draft-max 8 -f prompt.txt --json
    """
    from draftline.commands.prompt_input import gather
    from draftline.settings.resolve import resolve
    from draftline.terminal.answer import deliver, shortfall, summary
    from draftline.terminal.reporter import TerminalReporter
    from draftline.text.prompts import to_messages

    if words and "prompt" in flags:
        raise InputError("The prompt is given twice, as PROMPT and with --prompt: keep one of the two.")
    reporter = TerminalReporter()
    settings = resolve(profile, flags)
    prompt = gather(" ".join(words) if words else settings.prompt, settings, reporter)
    to_messages(prompt, settings.system)  # Refuse an empty prompt before any download.

    from draftline import Engine

    with Engine.from_profile(profile, reporter=reporter, **for_engine(flags)) as engine:
        reply = deliver(engine.stream(prompt), settings, reporter)
    if note := shortfall(reply):
        reporter.note(note)
    if settings.stats:
        reporter.aside(summary(reply))
