"""`draftline chat` holds a conversation, at a keyboard or through a pipe."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from draftline.commands.options import check_logprobs, client_for, option, with_draft_of, with_options
from draftline.errors import CUT_SHORT, InputError
from draftline.settings.schema import OPTIONS


@with_options([name for name in OPTIONS if name not in ("prompt", "file", "raw", "parallel")])
def chat(
    profile: str | None,
    flags: dict[str, object],
    files: Annotated[
        list[Path] | None, option("-f --file FILE", "Put these files before your first message.")
    ] = None,
    resume: Annotated[bool, option("--continue", "Go on with the last chat, and its settings.")] = False,
    no_save: Annotated[bool, option("--no-save", "Keep no chat, typing or prompt on disk.")] = False,
) -> None:
    """Talk to a model. Type /help for the commands.

    \b
    draftline chat
    draftline chat -P qwen3-8b --no-think --system "Answer briefly."
    draftline chat --continue
    draftline chat --json < one-message-a-line.txt
    """
    from draftline.commands.chat import repl, store
    from draftline.commands.chat.files import recap
    from draftline.commands.chat.session import Session
    from draftline.commands.prompt_input import note_unused, read_files
    from draftline.commands.terminal.reporter import TerminalReporter
    from draftline.settings.resolve import note_no_draft

    reporter, path = TerminalReporter(), store.latest() if resume else None
    if resume and not path:
        raise InputError("There is no chat to continue: leave out --continue to start one.")
    conversation, settings, autosave = store.resume(path, profile, flags)
    if settings.raw:
        raise InputError("A chat needs the chat template, which --raw skips: drop it, or use run.")
    check_logprobs(settings, flags)
    note_unused(settings, reporter)
    if Path("-") in (files or ()):
        raise InputError("A chat reads its messages from standard input, so -f cannot: name a file.")
    attached = read_files(files or (), settings)

    with client_for(settings, flags, reporter, no_save=no_save) as engine:
        settings = with_draft_of(engine, settings)
        if not engine.has_chat_template:
            raise InputError(
                "This model has no chat template: give one with --chat-template FILE, or use run."
            )
        session = Session(engine, settings, reporter, conversation, None if no_save else autosave)
        for text in attached:
            session.attach(text)
        if not (sys.stdin and sys.stdin.isatty()):
            if path:
                reporter.aside(store.continuing(path, conversation))
            repl.from_pipe(session)
            raise typer.Exit(CUT_SHORT if session.has_unusable_reply else 0)
        note_no_draft(settings, reporter)
        reporter.aside(f"Chatting with {settings.model}. Type /help for commands, Ctrl-D to leave.")
        reporter.say(f"{recap(conversation)}\n" if path else "")
        repl.from_keyboard(session)
