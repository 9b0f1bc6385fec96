"""Writes settings down as a profile or for a saved chat, so that they mean the same from any folder."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from draftline.errors import InputError, RunError, brief
from draftline.settings import profiles
from draftline.settings.schema import COMMAND_ONLY, FILES, OPTIONS, Settings, key
from draftline.settings.values import UNDONE_BY_EMPTY, Layer
from draftline.storage import folders


def new_path(name: str) -> Path:
    """Returns the path for a new profile, so that a bad `name` is refused before any long work."""
    if profiles.is_path(name):
        path = profiles.expanded(name)
    elif re.fullmatch(r"\w[\w.-]{0,99}", name):
        path = folders.personal_profiles() / f"{name.lower()}.toml"
        known = profiles.available().get(name.lower(), path)
        path = path if profiles.is_bundled(known) else known
    else:
        raise InputError(
            f"{name!r} cannot name a profile: use letters, digits and dashes, or a .toml file's path."
        )
    if os.path.lexists(path):
        raise InputError(f"The profile {path} exists already: choose another name, or delete it.")
    folder = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise InputError(f"The profile {path} cannot be written in {folder}: choose another place.")
    return path


def standalone(settings: Settings) -> dict[str, object]:
    """The keys and values that give an engine these settings, with no profile below them."""
    lasting = {name: getattr(settings, name) for name in OPTIONS if name not in {*COMMAND_ONLY, "verbose"}}
    changed = {
        name: value
        for name, value in lasting.items()
        if value != getattr(Settings, name) or name in settings.chosen
    }
    return written(changed | {"strategy": settings.strategy})


def written(layer: Layer) -> dict[str, object]:
    """Returns settings as keys and values that TOML and JSON can hold."""
    return {key(name): _plain(name, layer[name]) for name in OPTIONS if name in layer}


def save(path: Path, values: Mapping[str, object]) -> None:
    text = "".join(f"{name} = {toml(value)}\n" for name, value in values.items())
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("x", encoding="utf-8", errors="replace")
        try:
            with file:
                file.write(text)
        except BaseException:
            path.unlink()
            raise
    except OSError as error:
        raise RunError(
            f"The profile {path} could not be written ({brief(error)}): check the disk."
        ) from error


def _plain(name: str, value: Any) -> object:
    if value is None:  # It undoes what a lower level set.
        return "" if name in UNDONE_BY_EMPTY else -1
    if name in FILES:
        return str(value.absolute() if isinstance(value, Path) else value)
    if name == "lora":
        return [str(path.absolute()) for path in value]
    return _anchored(value) if name in ("model", "draft") else value


def _anchored(spec: str) -> str:
    """Makes a local model's path absolute, since a profile's paths are relative to its own folder."""
    spec = spec.strip()
    exists = any(map(os.path.exists, (spec, re.sub(r":\w+$", "", spec))))
    is_file_name = spec.lower().endswith(".gguf") and spec.count("/") < 2 and spec[0] != "~"
    return str(Path(spec).absolute()) if exists or is_file_name or spec.startswith(".") else spec


def toml(value: object) -> str:
    """Returns a value as TOML. JSON spells these values the same way, except for one control character."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
