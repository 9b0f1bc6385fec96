"""`draftline run`."""

from typing import Annotated

import typer

from draftline.commands.options import check_logprobs, for_one_request, with_options
from draftline.errors import InputError, RunError, brief
from draftline.settings.schema import OPTIONS

_PANEL = "Run"


@with_options([name for name in OPTIONS if name != "parallel"])
def run(
    profile: str | None,
    flags: dict[str, object],
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="PROMPT", help="Comes after any piped input.", show_default=False),
    ] = None,
    resume: Annotated[
        bool,
        typer.Option(
            "--continue",
            help="Go on from the latest answer or chat, with its settings.",
            rich_help_panel=_PANEL,
        ),
    ] = False,
    no_save: Annotated[
        bool,
        typer.Option(
            "--no-save", help="Keep neither the prompt nor the answer on disk.", rich_help_panel=_PANEL
        ),
    ] = False,
) -> None:
    """Answer one prompt, streamed.

    \b
    draftline run "Why is the sky blue?"
    git diff | draftline run "Describe this change" --temp 0
    draftline run -m main.gguf -md draft.gguf --draft-max 8 -f prompt.txt --json
    draftline run --continue "Now in one sentence"
    """

    from draftline.chat import store
    from draftline.commands.prompt_input import gather
    from draftline.terminal.answer import deliver, shortfall, summary
    from draftline.terminal.reporter import TerminalReporter
    from draftline.text.messages import to_messages

    if words and "prompt" in flags:
        raise InputError("The prompt is given twice, as PROMPT and with --prompt: keep one of the two.")
    reporter = TerminalReporter()
    path = store.latest_chat_or_answer() if resume else None
    if resume and not path:
        raise InputError("There is no answer or chat to continue: leave out --continue.")
    conversation, settings, autosave = store.resume(path, profile, flags)
    if resume and settings.raw:
        raise InputError(
            "--continue needs the chat template, which --raw skips: add --no-raw, or start anew."
        )
    check_logprobs(settings, flags)
    prompt = gather(" ".join(words) if words else settings.prompt, settings, reporter)
    to_messages(prompt, settings.system)  # Refuse an empty prompt before any download.

    from draftline import Engine
    from draftline.chat.session import Session

    with Engine.from_settings(for_one_request(settings, flags, no_save=no_save), reporter) as engine:
        if resume:
            session = Session(
                engine, settings, reporter, conversation, None if no_save else autosave, markdown=False
            )
            return session.say(prompt)
        stream, asked = engine.stream(prompt), conversation.saying("user", prompt)

        def keep(text: str) -> None:
            try:
                store.write(store.last_answer(), asked.saying("assistant", text), settings)
            except RunError as error:
                reporter.note(
                    f"This answer cannot be kept for --continue ({brief(error.__cause__ or error)})."
                )

        reply = deliver(stream, settings, reporter, keep=None if no_save else keep)
    if note := shortfall(reply):
        reporter.note(note)
    if settings.stats:
        reporter.aside(summary(reply))
    return None
