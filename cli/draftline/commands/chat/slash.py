"""The slash commands of a chat. Each takes the rest of its line, and returns what to say about it."""

import re
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from draftline.commands.chat import files, store
from draftline.commands.chat.conversation import Conversation
from draftline.commands.chat.session import SETTABLE, Session
from draftline.commands.terminal import desktop
from draftline.commands.terminal.answer import details
from draftline.errors import InputError, suggestion
from draftline.settings.resolve import as_options
from draftline.settings.saving import toml, written
from draftline.settings.schema import OPTIONS, SWITCHES, Settings, key
from draftline.settings.values import check_layer, choices, name_of
from draftline.text.code_blocks import first_code_block
from draftline.text.files import MAX_PROMPT_BYTES, read_text


class Command(NamedTuple):
    run: Callable[[Session, str], str]
    argument: str
    help: str


def _help(session: Session, _: str) -> str:
    lines = [f"{f'{name} {command.argument}':<20}{command.help}" for name, command in COMMANDS.items()]
    keys = 'Alt+Enter starts a new line, as does Enter between """ and """. Ctrl-C stops a reply.'
    return "\n".join([*lines, keys, "To start a message with a slash, type two."])


def _clear(session: Session, _: str) -> str:
    session.start(Conversation())
    return "A new chat, with the same settings."


def _retry(session: Session, _: str) -> str:
    if session.unanswered:
        session.say(session.unanswered)
    else:
        asked = session.conversation.before(_last_turn(session) + 1)
        session.answer(asked, replace(session.settings, seed=None))
    return ""


def _undo(session: Session, _: str) -> str:
    session.keep(session.conversation.before(_last_turn(session)))
    return "Took back the last turn."


def _last_turn(session: Session) -> int:
    if not session.conversation.turns:
        raise InputError("There is no turn yet: type a message first.")
    return session.conversation.turns[-1]


def _system(session: Session, text: str) -> str:
    if text:
        session.change({"system": None if text.lower() == "none" else files.unquoted(text)})
    return (
        f"System prompt: {session.settings.system}" if session.settings.system else "No system prompt is set."
    )


def _set(session: Session, text: str) -> str:
    before = _in_effect(session)
    written_key, value = [*re.split(r"\s*=\s*|\s+", text, maxsplit=1), ""][:2]
    names = [name_of(written_key, str)] if text else SETTABLE
    if names[0] not in SETTABLE:
        raise InputError(
            f"{key(names[0])} cannot change during a chat: leave, and give it to chat --continue."
        )
    if value:
        given = (
            as_options(Settings(), "request")[names[0]]
            if value.lower() == "default"
            else files.unquoted(value)
        )
        given = given.replace("\\n", "\n") if names[0] == "stop" and given else given
        layer = check_layer({names[0]: None if (names[0], value) == ("system", "none") else given}, key)
        # Undoing a draft's shape does not ask for a chain, as giving one does.
        session.change(
            ({"strategy": session.settings.strategy} if value.lower() == "default" else {}) | layer
        )
    after = _in_effect(session)
    shown = [name for name in SETTABLE if name in names or after[name] != before[name]]
    values = written(after)
    return "\n".join(
        f"{key(name)} = {'unset' if after[name] is None else toml(values[key(name)])}" for name in shown
    )


def _in_effect(session: Session) -> dict[str, object]:
    settings = session.engine.with_model_defaults(session.settings)
    return {name: getattr(settings, name) for name in SETTABLE}


def _drafts(session: Session, _: str) -> str:
    session.settings = replace(session.settings, show_drafts=(is_on := not session.settings.show_drafts))
    return "Tokens are coloured by their drafter." if is_on else "Replies are shown as Markdown."


def _stats(session: Session, _: str) -> str:
    if not session.replies:
        raise InputError("There is no reply yet: type a message first.")
    return details(session.replies, session.engine.context_size)


def _edit(session: Session, text: str) -> str:
    """The message is kept for /retry if it fails."""
    if text.lower() not in ("", "last"):
        raise InputError(
            "/edit writes a new message, and /edit last changes your last one: type one of those."
        )
    turn = _last_turn(session) if text and not session.unanswered else None
    last = session.unanswered if turn is None else session.conversation.messages[turn]["content"]
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "message.md")).write_text(last if text else "", encoding="utf-8")
        desktop.edit(file)
        message = read_text(file, "message", MAX_PROMPT_BYTES, session.settings.encoding).strip("\n")
    if not message.strip():
        return "The message is empty, so nothing is sent."
    session.reporter.aside(message)
    session.say(message, in_place_of=turn)
    return ""


def _copy(session: Session, text: str) -> str:
    replies = [one["content"] for one in session.conversation.messages if one["role"] == "assistant"]
    if text.lower() not in ("", "code"):
        raise InputError(
            "/copy copies the last reply, and /copy code its first code block: type one of those."
        )
    if not replies:
        raise InputError("There is no reply yet: type a message first.")
    if (copied := first_code_block(replies[-1]) if text else replies[-1]) is None:
        raise InputError("The last reply has no code block: type /copy for all of it.")
    return desktop.copy(copied)


def _exit(session: Session, _: str) -> str:
    raise EOFError


COMMANDS = {
    "/help": Command(_help, "", "Show this list"),
    "/clear": Command(_clear, "", "Start a new chat"),
    "/retry": Command(_retry, "", "Answer the last message again, with a new seed"),
    "/undo": Command(_undo, "", "Take back the last message and its reply"),
    "/edit": Command(_edit, "[last]", "Write a message in your editor, or change the last one there"),
    "/copy": Command(_copy, "[code]", "Copy the last reply, or its first code block"),
    "/system": Command(_system, "[TEXT]", "Show or set the system prompt; none removes it"),
    "/set": Command(_set, "[KEY [VALUE]]", "Show or change an option, as in /set temp 0; default undoes it"),
    "/drafts": Command(_drafts, "", "Colour each token by where it came from, or stop that"),
    "/stats": Command(_stats, "", "Figures for the last reply and the whole chat"),
    "/file": Command(files.attach, "PATH", "Put a text file before the next message; none takes it back"),
    "/save": Command(files.save, "NAME|FILE", "Save the chat under a name, or as Markdown in a .md file"),
    "/load": Command(files.load, "[NAME|FILE]", "List the earlier chats, or open one by its number or name"),
    "/exit": Command(_exit, "", "Leave, as Ctrl-D does"),
}
_ALIASES = {"/?": "/help", "/quit": "/exit", "/bye": "/exit"}


def take(session: Session, line: str, *, literal: bool = False) -> None:
    """Handles a line as a message or a command. A path such as /etc/hosts is not taken for a command."""
    found = None if literal else re.fullmatch(r"(/[a-zA-Z?]*)(?:\s+(.*?))?\s*", line, re.DOTALL)
    if not found:
        if line.strip():
            session.say(line[1:] if re.match(r"//\w", line) and not literal else line)
        return
    name, argument = _ALIASES.get(found[1].lower(), found[1].lower()), found[2] or ""
    if name not in COMMANDS:
        raise InputError(f"{name} is not a command: {suggestion(name, COMMANDS, 'type /help for the list')}")
    if argument and not COMMANDS[name].argument:
        raise InputError(
            f"{name} takes nothing after it: to send that as a message, start it with two slashes."
        )
    if said := COMMANDS[name].run(session, argument):
        session.reporter.say(said)


def completions(words: list[str]) -> Iterable[tuple[str, str]]:
    """What may follow the whole words of a line, each with its help."""
    match words:
        case []:
            return ((name, command.help) for name, command in COMMANDS.items())
        case ["/set"]:
            return ((key(name), OPTIONS[name].help) for name in SETTABLE)
        case ["/set", option] if (name := option.replace("-", "_")) in SETTABLE:
            return ((word, "") for word in (("true", "false") if name in SWITCHES else choices(name)))
        case ["/load" | "/save"]:
            return ((name, "") for name in store.names())
    return ()
