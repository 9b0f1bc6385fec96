"""`draftline chat`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from draftline.commands.options import check_logprobs, files_option, for_one_request, with_options
from draftline.errors import InputError
from draftline.settings.schema import OPTIONS

_PANEL = "Chat"


@with_options([name for name in OPTIONS if name not in ("prompt", "file", "raw", "parallel")])
def chat(
    profile: str | None,
    flags: dict[str, object],
    files: Annotated[
        list[Path] | None, files_option("Put this file before your first message. Repeatable.")
    ] = None,
    resume: Annotated[
        bool,
        typer.Option(
            "--continue", help="Go on with the last chat, and its settings.", rich_help_panel=_PANEL
        ),
    ] = False,
    no_save: Annotated[
        bool,
        typer.Option("--no-save", help="Keep no chat, typing or prompt on disk.", rich_help_panel=_PANEL),
    ] = False,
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
    from draftline.commands.chat.session import Session, check_for_chat
    from draftline.commands.intent import with_open_draft
    from draftline.commands.prompt_input import note_unused, read_files
    from draftline.commands.terminal.answer import require_whole
    from draftline.commands.terminal.reporter import TerminalReporter
    from draftline.engine.engine import Engine
    from draftline.placement.pair import note_no_draft, with_draft_on_disk

    reporter, path = TerminalReporter(), store.latest() if resume else None
    if resume and not path:
        raise InputError("There is no chat to continue: leave out --continue to start one.")
    conversation, settings, autosave = store.resume(path, profile, flags)
    check_for_chat(settings)
    check_logprobs(settings, flags)
    note_unused(settings, reporter)
    if Path("-") in (files or ()):
        raise InputError("A chat reads its messages from standard input, so -f cannot: name a file.")
    attached = read_files(files or (), settings)
    settings = with_draft_on_disk(with_open_draft(settings, profile, flags), reporter)

    with Engine.from_settings(for_one_request(settings, flags, no_save=no_save), reporter) as engine:
        if not engine.has_chat_template:
            raise InputError(
                "This model has no chat template: give one with --chat-template FILE, or use run."
            )
        session = Session(
            engine,
            settings,
            reporter,
            conversation,
            None if no_save else autosave,
        )
        for text in attached:
            session.attach(text)
        if not (sys.stdin and sys.stdin.isatty()):
            if path:
                reporter.aside(store.continuing(path, conversation))
            repl.from_pipe(session)
            return require_whole(session.replies, session.settings)
        note_no_draft(settings, reporter)
        reporter.aside(f"Chatting with {settings.model}. Type /help for commands, Ctrl-D to leave.")
        reporter.say(f"{recap(conversation)}\n" if path else "")
        return repl.from_keyboard(session)
