"""`draftline run` answers one prompt."""

from pathlib import Path
from typing import Annotated

import typer

from draftline.commands.options import check_logprobs, client_for, option, with_draft_of, with_options
from draftline.errors import CUT_SHORT, InputError, RunError, brief
from draftline.settings.schema import OPTIONS


@with_options([name for name in OPTIONS if name not in ("parallel", "file")])
def run(
    profile: str | None,
    flags: dict[str, object],
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="PROMPT", help="Your question. It comes after any piped input and files."),
    ] = None,
    files: Annotated[list[Path] | None, option("-f --file FILE", "Put these files before PROMPT.")] = None,
    extract: Annotated[bool, option("-x --extract", "Print only the answer's first code block.")] = False,
    resume: Annotated[
        bool, option("--continue", "Go on from the latest answer or chat, with its settings.")
    ] = False,
    no_save: Annotated[bool, option("--no-save", "Keep neither the prompt nor the answer on disk.")] = False,
) -> None:
    """Answer one prompt, and print the answer as it is written.

    \b
    draftline run "Why is the sky blue?"
    git diff | draftline run "Describe this change" --temp 0
    draftline run -m main.gguf -md draft.gguf --draft-max 8 -f prompt.txt --json
    draftline run --continue "Now in one sentence"
    """
    from draftline.commands.chat import store
    from draftline.commands.prompt_input import gather
    from draftline.commands.terminal.answer import View, deliver, is_unusable
    from draftline.commands.terminal.reporter import TerminalReporter
    from draftline.settings.resolve import as_options, note_no_draft
    from draftline.text.messages import to_messages

    if words and "prompt" in flags:
        raise InputError("The prompt is given twice, as PROMPT and with --prompt: keep one of the two.")
    reporter = TerminalReporter()
    path = store.latest(or_answer=True) if resume else None
    if resume and not path:
        raise InputError("There is no answer or chat to continue: leave out --continue.")
    conversation, settings, autosave = store.resume(path, profile, flags)
    if resume and settings.raw:
        raise InputError(
            "--continue needs the chat template, which --raw skips: add --no-raw, or start anew."
        )
    check_logprobs(settings, flags)
    if path:
        reporter.aside(store.continuing(path, conversation))
    prompt = gather(" ".join(words) if words else settings.prompt, files or (), settings, reporter)
    to_messages(prompt, settings.system, settings.prompt_template)  # A mistake is found before any download.

    view: View = "code" if extract else "text"

    def keep(text: str) -> None:
        try:
            store.write(
                store.last_answer(), conversation.saying("user", prompt).saying("assistant", text), settings
            )
        except RunError as error:
            reporter.note(f"This answer cannot be kept for --continue ({brief(error.__cause__ or error)}).")

    with client_for(settings, flags, reporter, no_save=no_save) as engine:
        settings = with_draft_of(engine, settings)
        if resume:
            from draftline.commands.chat.session import Session

            session = Session(engine, settings, reporter, conversation, None if no_save else autosave, view)
            session.say(prompt)
            reply = session.replies[-1]
        else:
            stream = engine.stream(prompt, **as_options(settings, "request"))
            note_no_draft(settings, reporter)
            reply = deliver(stream, settings, reporter, keep=None if no_save else keep, view=view)
    if is_unusable(reply, settings, view):
        raise typer.Exit(CUT_SHORT)
