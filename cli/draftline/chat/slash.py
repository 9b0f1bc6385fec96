"""The commands of a chat. Each takes the rest of its line, and returns what to say about it."""

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from draftline.chat import store
from draftline.chat.conversation import Conversation
from draftline.chat.session import Session
from draftline.errors import InputError, nearest
from draftline.settings.resolve import as_options
from draftline.settings.saving import standalone, toml, written
from draftline.settings.schema import OPTIONS, SWITCHES, Settings, key
from draftline.settings.values import check_layer, choices, name_of
from draftline.terminal.answer import details
from draftline.text.files import MAX_PROMPT_BYTES, read_text

_SETTABLE = [name for name, option in OPTIONS.items() if option.scope == "request" and name != "raw"]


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
        return ""
    session.answer(session.conversation.before(_last_turn(session) + 1), replace(session.settings, seed=None))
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
        session.change({"system": None if text.lower() == "none" else _unquoted(text)})
    return (
        f"System prompt: {session.settings.system}" if session.settings.system else "No system prompt is set."
    )


def _set(session: Session, text: str) -> str:
    before = _in_effect(session)
    written_key, value = [*re.split(r"\s*=\s*|\s+", text, maxsplit=1), ""][:2]
    names = [name_of(written_key, str)] if text else _SETTABLE
    if names[0] not in _SETTABLE:
        raise InputError(
            f"{key(names[0])} cannot change during a chat: leave, and give it to chat --continue."
        )
    if value:
        given = (
            as_options(Settings(), "request")[names[0]] if value.lower() == "default" else _unquoted(value)
        )
        given = given.replace("\\n", "\n") if names[0] == "stop" and given else given
        layer = check_layer({names[0]: None if (names[0], value) == ("system", "none") else given}, key)
        # Undoing a draft's shape does not ask for a chain, as giving one does.
        session.change(
            ({"strategy": session.settings.strategy} if value.lower() == "default" else {}) | layer
        )
    after = _in_effect(session)
    shown = [name for name in _SETTABLE if name in names or after[name] != before[name]]
    values = written(after)
    return "\n".join(
        f"{key(name)} = {'unset' if after[name] is None else toml(values[key(name)])}" for name in shown
    )


def _in_effect(session: Session) -> dict[str, object]:
    settings = session.engine.with_model_defaults(session.settings)
    return {name: getattr(settings, name) for name in _SETTABLE}


def _drafts(session: Session, _: str) -> str:
    return (
        "Tokens are coloured by their drafter."
        if session.toggle_drafts()
        else "Replies are shown as Markdown."
    )


def _stats(session: Session, _: str) -> str:
    if not session.replies:
        raise InputError("There is no reply yet: type a message first.")
    return details(session.replies, session.engine.context_size)


def _file(session: Session, text: str) -> str:
    if text.lower() == "none":
        session.attached.clear()
        return "No file will go before your next message."
    path = Path(os.path.expanduser(_needed(text, "/file notes.txt")))  # noqa: PTH111 (It never raises.)
    if not (content := read_text(path, "file", MAX_PROMPT_BYTES).strip("\n")).strip():
        raise InputError(f"The file {path} is empty: choose another.")
    tokens = session.engine.tokenize("\n\n".join([*session.attached, content]))
    session.attached.append(content)
    return f"{path} will go before your next message ({len(tokens):,} tokens so far)."


def _save(session: Session, text: str) -> str:
    path = store.path_of(_needed(text, "/save my-chat"))
    if os.path.lexists(path) and session.saved_as.get(path.resolve()) != store.version(path):
        try:
            earlier = store.read(path)
        except InputError:
            earlier = None
        if not (earlier and _goes_on_from(earlier, session)):
            raise InputError(
                f"{path} holds something other than this chat: choose another name, or delete it."
            )
        if not earlier.is_whole:
            raise InputError(f"{path} has keys that draftline would drop: choose another name.")
    store.write(path, session.conversation, session.settings)
    session.saved_as[path.resolve()] = store.version(path)
    return f"Saved as {path}"


def _goes_on_from(earlier: store.Saved, session: Session) -> bool:
    if messages := earlier.conversation.messages:
        return messages == session.conversation.messages[: len(messages)]
    return bool(earlier.settings["system"] in (None, session.settings.system))


def _load(session: Session, text: str) -> str:
    if not text:
        return f"Saved chats: {', '.join(store.names()) or 'none'}."
    conversation, layer, _ = store.read(store.path_of(_unquoted(text)))
    ours = "model" in layer
    values = (as_options(Settings(), "request") if ours else {}) | layer
    session.change({name: values[name] for name in _SETTABLE if name in values}, conversation)
    if ours and layer["model"] != standalone(session.settings)["model"]:
        session.reporter.note(
            f"That chat was with {layer['model']}, and goes on with {session.settings.model}."
        )
    return recap(conversation)


def _exit(session: Session, _: str) -> str:
    raise EOFError


def _needed(text: str, example: str) -> str:
    if not _unquoted(text):
        raise InputError(f"That needs a name: try {example}.")
    return _unquoted(text)


def _unquoted(text: str) -> str:
    quoted = re.fullmatch(r"""(\"\"\"|"|')(.*)\1""", text, re.DOTALL)
    return quoted[2].strip("\n") if quoted else text


COMMANDS = {
    "/help": Command(_help, "", "Show this list"),
    "/clear": Command(_clear, "", "Start a new chat"),
    "/retry": Command(_retry, "", "Answer the last message again, with a new seed"),
    "/undo": Command(_undo, "", "Take back the last message and its reply"),
    "/system": Command(_system, "[TEXT]", "Show or set the system prompt; none removes it"),
    "/set": Command(_set, "[KEY [VALUE]]", "Show or change an option, as in /set temp 0; default undoes it"),
    "/drafts": Command(_drafts, "", "Colour each token by where it came from, or stop that"),
    "/stats": Command(_stats, "", "Figures for the last reply and the whole chat"),
    "/file": Command(_file, "PATH", "Put a text file before the next message; none takes it back"),
    "/save": Command(_save, "NAME|FILE", "Save the chat under a name"),
    "/load": Command(_load, "[NAME|FILE]", "Open a saved chat, or list them"),
    "/exit": Command(_exit, "", "Leave, as Ctrl-D does"),
}
_ALIASES = {"/?": "/help", "/quit": "/exit", "/bye": "/exit"}


def recap(conversation: Conversation) -> str:
    turns = len(conversation.turns)
    last = [
        f"{message['role']}: {' '.join(message['content'].split())}" for message in conversation.messages[-2:]
    ]
    lines = [line if len(line) <= 200 else f"{line[:199]}…" for line in last]
    return "\n".join([f"Continuing a chat of {turns} turn{'s' * (turns != 1)}.", *lines])


def take(session: Session, line: str, *, literal: bool = False) -> None:
    """A message or a command. A path such as /etc/hosts is not taken for a command."""
    found = None if literal else re.fullmatch(r"(/[a-zA-Z?]*)(?:\s+(.*?))?\s*", line, re.DOTALL)
    if not found:
        if line.strip():
            session.say(line[1:] if re.match(r"//\w", line) and not literal else line)
        return
    name, argument = _ALIASES.get(found[1].lower(), found[1].lower()), found[2] or ""
    if name not in COMMANDS:
        raise InputError(f"{name} is not a command: did you mean {nearest(name, COMMANDS)}?")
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
            return ((key(name), OPTIONS[name].help) for name in _SETTABLE)
        case ["/set", option] if (name := option.replace("-", "_")) in _SETTABLE:
            return ((word, "") for word in (("true", "false") if name in SWITCHES else choices(name)))
        case ["/load" | "/save"]:
            return ((name, "") for name in store.names())
    return ()
