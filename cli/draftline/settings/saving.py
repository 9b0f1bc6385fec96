"""Write settings as a profile that stands on its own."""

import json
import os
import re
from pathlib import Path

from draftline import folders
from draftline.errors import InputError, RunError, brief
from draftline.settings import profiles
from draftline.settings.schema import COMMAND_ONLY, OPTIONS, Settings, key


def new_path(name: str) -> Path:
    """Where the profile `name` is to go. That is checked before the work that leads to it."""
    if profiles.is_path(name):
        path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's own raises on an unknown user.)
    elif re.fullmatch(r"\w[\w.-]{0,99}", name):
        path = folders.personal_profiles() / f"{name.lower()}.toml"
        known = profiles.available().get(name.lower(), path)
        path = known if known.parent != folders.bundled_profiles() else path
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


def save(path: Path, settings: Settings, description: str) -> None:
    values = {"description": description}
    for name in OPTIONS.keys() - COMMAND_ONLY - {"verbose"}:
        value = getattr(settings, name)
        if value != getattr(Settings, name) or name == "strategy":
            values[name] = _anchored(value) if name in ("model", "draft") else value
    order = ["description", *OPTIONS]
    text = "".join(f"{key(name)} = {_toml(values[name])}\n" for name in order if name in values)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8", errors="replace") as file:
            file.write(text)
    except OSError as error:
        raise RunError(
            f"The profile {path} could not be written ({brief(error)}): check the disk."
        ) from error


def _anchored(spec: str) -> str:
    """A local model was named from the working folder, and a profile would look beside itself."""
    spec = spec.strip()
    is_local = os.path.exists(spec) or os.path.exists(re.sub(r":\w+$", "", spec))  # noqa: PTH110 (It never raises.)
    return str(Path(spec).absolute()) if is_local else spec


def _toml(value: object) -> str:
    """JSON writes these values as TOML does, but for one control character."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
