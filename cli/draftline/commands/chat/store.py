"""Finds, reads and writes saved chats, which only their owner can read. docs/chat.md has the format."""

import json
import os
import re
import secrets
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from draftline.commands.chat.conversation import Conversation
from draftline.errors import InputError, RunError, brief
from draftline.settings import profiles, saving
from draftline.settings.resolve import resolve
from draftline.settings.schema import Settings
from draftline.settings.values import Layer, check_layer
from draftline.storage import folders
from draftline.text.files import read_text
from draftline.text.messages import to_messages

VERSION = 1

_MAX_BYTES = 64 * 2**20


class Saved(NamedTuple):
    conversation: Conversation
    settings: Layer
    """The system prompt included. A file from another program has no others."""
    is_whole: bool = True
    """False if the file has more, such as another program's keys, which writing it again would drop."""


def names() -> list[str]:
    return sorted(path.stem for path in folders.data("saved").glob("*.json"))


def path_of(name: str) -> Path:
    """Returns the file of a chat, given its name or its path."""
    if re.fullmatch(r"\w[\w -]{0,99}", name):
        return folders.data("saved") / f"{name}.json"
    return profiles.expanded(name)


def latest(*, or_answer: bool = False) -> Path | None:
    paths = [*folders.data("chats").glob("*.json"), *([last_answer()] if or_answer else [])]
    return max(filter(version, paths), key=version, default=None)


def every_chat() -> list[Path]:
    """Returns all chats, whether saved by name or automatically, the latest first."""
    paths = (path for folder in ("saved", "chats") for path in folders.data(folder).glob("*.json"))
    return sorted(paths, key=version, reverse=True)


def last_answer() -> Path:
    """The exchange of the latest `draftline run`, in the format of a chat."""
    return folders.data("last-answer.json")


def read(path: Path, encoding: str | None = None) -> Saved:
    def flaw(cause: str) -> InputError:
        return InputError(f"The chat {path} cannot be opened, as {cause}.")

    try:
        data = json.loads(read_text(path, "chat", _MAX_BYTES, encoding))
    except (ValueError, RecursionError) as error:
        raise flaw(f"it is not valid JSON ({brief(error)}): correct it") from None
    data = data if isinstance(data, dict) else {"messages": data}
    if (written := data.get("version", VERSION)) not in (VERSION, str(VERSION), f"{VERSION}.0"):
        is_later = isinstance(written, int) and written > VERSION
        fix = "upgrade draftline" if is_later else "choose a file that /save wrote"
        raise flaw(f"its version is not {VERSION}: {fix}")
    given, settings, forgotten = data.get("messages"), data.get("settings", {}), data.get("forgotten", 0)
    if not (isinstance(given, list) and isinstance(settings, dict) and isinstance(forgotten, int)):
        raise flaw("it has no list of messages, or malformed settings: choose a file that /save wrote")
    try:
        messages = to_messages([*given, {"role": "user", "content": "."}])[:-1]
    except InputError:
        raise flaw("a message lacks a role or text content: correct it") from None
    layer = check_layer(settings, lambda written: f"In {path}, {written}")
    is_whole = messages == given and data.keys() <= {"version", "settings", "forgotten", "messages"}
    layer["system"] = messages.pop(0)["content"] if messages and messages[0]["role"] == "system" else None
    return Saved(
        Conversation(tuple(messages), forgotten if 0 <= forgotten < len(messages) else 0), layer, is_whole
    )


def read_if_chat(path: Path) -> Saved | None:
    with suppress(InputError):
        return read(path) if path.is_file() else None
    return None


def write(path: Path, conversation: Conversation, settings: Settings) -> None:
    values = saving.standalone(settings)
    system = [{"role": "system", "content": text}] if (text := values.pop("system", None)) else []
    messages = [*system, *conversation.messages]
    data = {"version": VERSION, "settings": values, "forgotten": conversation.forgotten, "messages": messages}
    write_text(path, json.dumps(data, ensure_ascii=False, indent=2) + "\n")


def write_text(path: Path, text: str) -> None:
    partial = None
    try:
        path = path.resolve()
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        handle, partial = tempfile.mkstemp(".partial", ".", path.parent)
        with os.fdopen(handle, "w", encoding="utf-8", errors="backslashreplace") as file:
            print(text, end="", file=file, flush=True)
            os.fsync(handle)
        Path(partial).replace(path)
    except (OSError, ValueError, RuntimeError) as error:
        raise RunError(
            f"The chat could not be saved as {path} ({brief(error)}): /save it elsewhere."
        ) from error
    finally:
        if partial:
            Path(partial).unlink(missing_ok=True)


class Autosave:
    """The file that one conversation is kept in."""

    def __init__(self, path: Path | None = None) -> None:
        self._path, self._version = path, path and version(path)

    def write(self, conversation: Conversation, settings: Settings) -> None:
        # If another terminal has continued the same chat, each goes on in a file of its own.
        if self._path is None or version(self._path) != self._version:
            self._path = (
                folders.data("chats") / f"{time.strftime('%Y-%m-%d-%H%M%S')}-{secrets.token_hex(3)}.json"
            )
        write(self._path, conversation, settings)
        self._version = version(self._path)


def resume(
    path: Path | None, profile: str | None, flags: Mapping[str, object]
) -> tuple[Conversation, Settings, Autosave]:
    """A command's conversation, its settings, and where to keep it. With no `path`, it is a new one."""
    conversation, stored, is_whole = read(path) if path else Saved(Conversation(), {})
    settings = resolve(profile, flags, stored)
    if settings.system is None:  # It belongs to the conversation, even under another profile.
        settings = replace(settings, system=stored.get("system"))
    return conversation, settings, Autosave(path if is_whole else None)


def continuing(path: Path, conversation: Conversation) -> str:
    """Says which conversation goes on. After a run that failed, it is not the last thing that was asked."""
    asked = next((one["content"] for one in reversed(conversation.messages) if one["role"] == "user"), "")
    shown = shortened(asked.strip().rpartition("\n")[2], 70)  # The question comes after any files.
    return f'Continuing the conversation of {saved_at(path)}, which last asked "{shown}".'


def saved_at(path: Path) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime([*version(path), 0][0] / 1e9))


def shortened(text: str, most: int) -> str:
    line = " ".join(text.split())
    return line if len(line) <= most else f"{line[: most - 1]}…"


def version(path: Path) -> tuple[int, ...]:
    """Returns a value that changes when the file does. It is empty if there is no file."""
    with suppress(OSError):
        found = path.stat()
        return found.st_mtime_ns, found.st_ino, found.st_size
    return ()
