"""The commands of a chat that read and write files: `/file`, `/save` and `/load`."""

import os
import re

from draftline.commands.chat import store
from draftline.commands.chat.conversation import Conversation
from draftline.commands.chat.session import SETTABLE, Session
from draftline.errors import InputError
from draftline.settings.profiles import expanded
from draftline.settings.resolve import as_options
from draftline.settings.saving import standalone
from draftline.settings.schema import Settings
from draftline.text.files import MAX_PROMPT_BYTES, read_text

_FIRST_LINE = 60


def attach(session: Session, name: str) -> str:
    if name.lower() == "none":
        session.attached.clear()
        return "No file will go before your next message."
    path = expanded(_needed(name, "/file notes.txt"))
    content = read_text(path, "file", MAX_PROMPT_BYTES, session.settings.encoding).strip("\n")
    if not content.strip():
        raise InputError(f"The file {path} is empty: choose another.")
    return f"{path} will go before your next message ({session.attach(content):,} tokens so far)."


def save(session: Session, name: str) -> str:
    path = store.path_of(_needed(name, "/save my-chat"))
    earlier = store.read_if_chat(path)
    if os.path.lexists(path) and session.saved_as.get(path.resolve()) != store.version(path):
        if not (earlier and _goes_on_from(earlier, session)):
            raise InputError(
                f"{path} holds something other than this chat: choose another name, or delete it."
            )
        if not earlier.is_whole:
            raise InputError(f"{path} has keys that draftline would drop: choose another name.")
    if path.suffix.lower() in (".md", ".markdown") and not earlier:  # A file that holds a chat stays one.
        store.write_text(path, _markdown(session))
        said = f"Saved as {path}, in Markdown. To keep a chat that /load can open, use /save NAME."
    else:
        store.write(path, session.conversation, session.settings)
        said = f"Saved as {path}"
    session.saved_as[path.resolve()] = store.version(path)
    return said


def load(session: Session, name: str) -> str:
    if not name:
        return _listing(session)
    path = store.path_of(unquoted(name))
    if name.isdecimal() and len(name) < 9 and not path.exists():
        listed = session.listed or store.every_chat()
        if not 1 <= int(name) <= len(listed):
            raise InputError(f"There is no chat {name}: type /load to list them.")
        path = listed[int(name) - 1]
    conversation, layer, _ = store.read(path, session.settings.encoding)
    ours = "model" in layer
    values = (as_options(Settings(), "request") if ours else {}) | layer
    session.change({key: values[key] for key in SETTABLE if key in values}, conversation)
    if ours and layer["model"] != standalone(session.settings)["model"]:
        session.reporter.note(
            f"That chat was with {layer['model']}, and goes on with {session.settings.model}."
        )
    return recap(conversation)


def recap(conversation: Conversation) -> str:
    turns = len(conversation.turns)
    last = [
        f"{message['role']}: {store.shortened(message['content'], 190)}"
        for message in conversation.messages[-2:]
    ]
    return "\n".join([f"Continuing a chat of {turns} turn{'s' * (turns != 1)}.", *last])


def _listing(session: Session) -> str:
    """The latest is number 1, and comes last, next to where the user types."""
    session.listed = store.every_chat()
    lines = []
    for number, path in enumerate(session.listed, 1):
        first = "(cannot be opened)"
        if saved := store.read_if_chat(path):
            text = next((one["content"] for one in saved.conversation.messages), "(empty)")
            first = store.shortened(text.strip().partition("\n")[0], _FIRST_LINE)
        name = f"[{path.stem}] " * (path == store.path_of(path.stem))
        lines.append(f"{number:>3}  {store.saved_at(path)}  {name}{first}")
    return "\n".join(
        [*reversed(lines), "Open one with /load NUMBER." if lines else "There are no earlier chats."]
    )


def _markdown(session: Session) -> str:
    system = [{"role": "system", "content": session.settings.system}] * bool(session.settings.system)
    return "\n".join(
        f"## {str(one['role']).title()}\n\n{one['content']}\n"
        for one in (*system, *session.conversation.messages)
    )


def _goes_on_from(earlier: store.Saved, session: Session) -> bool:
    if messages := earlier.conversation.messages:
        return messages == session.conversation.messages[: len(messages)]
    return bool(earlier.settings["system"] in (None, session.settings.system))


def _needed(name: str, example: str) -> str:
    if not name:
        raise InputError(f"That needs a name: try {example}.")
    return unquoted(name)


def unquoted(text: str) -> str:
    quoted = re.fullmatch(r"""(\"\"\"|"|')(.*)\1""", text, re.DOTALL)
    return quoted[2].strip("\n") if quoted else text
