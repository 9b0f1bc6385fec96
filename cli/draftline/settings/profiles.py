"""Finds and reads profiles: flat TOML files that may extend one another."""

import os
import re
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from draftline.errors import InputError, brief
from draftline.settings.schema import FILES
from draftline.settings.values import Layer, check_layer, normal_key
from draftline.storage import folders
from draftline.text.files import MAX_SETTING_BYTES, read_text


class Profile(NamedTuple):
    path: Path
    description: str
    extends: str | None
    layer: Layer


def available() -> dict[str, Path]:
    """Profiles by name. A personal one shadows a bundled one."""
    return _listing(folders.bundled_profiles()) | _listing(folders.personal_profiles())


def load(name: str, encoding: str | None = None) -> list[Profile]:
    """Returns the profile and all that it extends, the most basic first."""
    loaded: list[Profile] = []
    parent: str | None = name
    while parent is not None:
        chain = [profile.path for profile in loaded]
        path = path_of(parent, chain[-1] if chain else None)
        if path in chain:
            loop = " extends ".join(link.name for link in [*chain, path])
            raise InputError(f"Profiles extend each other in a circle ({loop}): remove one extends.")
        loaded.append(_read(path, encoding))
        parent, encoding = loaded[-1].extends, encoding or loaded[-1].layer.get("encoding")
    return loaded[::-1]


def bundled(name: str) -> Profile:
    """Returns a bundled profile, even if a personal one shadows it."""
    return _read(folders.bundled_profiles() / f"{name}.toml")


def extenders_of(path: Path) -> list[str]:
    """The personal profiles that would lose their parent without this file."""
    found = []
    for name, other in _listing(folders.personal_profiles()).items():
        with suppress(InputError):
            parent = _read(other).extends
            has_fallback = parent and parent.lower() in _listing(folders.bundled_profiles())
            found += [name] if parent and not has_fallback and path_of(parent, other) == path else []
    return found


def is_profile(path: Path) -> bool:
    """Whether the file reads as a profile, unlike a pyproject.toml, say."""
    try:
        _read(path)
    except InputError:
        return False
    return path.suffix.lower() == ".toml"


def is_bundled(path: Path) -> bool:
    return path.parent == folders.bundled_profiles().resolve()


def is_path(name: str) -> bool:
    return name.lower().endswith(".toml") or Path(name).name != name


def _listing(folder: Path) -> dict[str, Path]:
    files = sorted(folder.glob("*.[tT][oO][mM][lL]"))
    return {path.stem.lower(): _real(path) for path in files}


def expanded(path: str | Path) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's own raises on an unknown user.)


def _real(path: Path) -> Path:
    """Follows links. A pipe, or a path that leads nowhere, stays as written."""
    try:
        return path.resolve(strict=True)
    except (OSError, RuntimeError, ValueError):
        return path


def path_of(name: str, child: Path | None = None) -> Path:
    """Returns a profile's file. `child` is the profile that extends it, if one does."""
    if is_path(name):
        return _real((child.parent if child else Path()) / expanded(name))
    profiles = available()
    # A personal profile may extend the bundled one that it shadows.
    if child is not None and profiles.get(name.lower()) == child:
        profiles |= _listing(folders.bundled_profiles())
    if name.lower() in profiles:
        return profiles[name.lower()]
    extended = f", which {child} extends" if child else ""
    raise InputError(
        f"There is no profile named {name!r}{extended}: "
        f"use one of {', '.join(sorted(profiles))}, or the path of a .toml file."
    )


def _read(path: Path, encoding: str | None = None) -> Profile:
    text = read_text(path, "profile", MAX_SETTING_BYTES, encoding)
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f'The profile {path} is not valid TOML ({brief(error)}): write key = "text" or key = 4, '
            "one a line."
        ) from None

    def describe(written: str) -> str:
        found = re.search(rf"""^[ \t\["']*{re.escape(written)}["' \t]*[=\].]""", text, re.MULTILINE)
        line = f", line {text.count(chr(10), 0, found.start()) + 1}" if found else ""
        return f"In {path}{line}, {written}"

    about: dict[str, str] = {}
    for written, value in list(table.items()):
        if isinstance(value, dict):
            raise InputError(f"{describe(written)} starts a table: a profile is flat, so remove that name.")
        if normal_key(written) in ("description", "extends"):
            if not isinstance(value, str):
                raise InputError(f"{describe(written)} must be text in quotes.")
            about[normal_key(written)] = table.pop(written)
    layer = _anchor_paths(check_layer(table, describe), path.parent)
    return Profile(path, about.get("description", ""), about.get("extends"), layer)


def _anchor_paths(layer: Layer, folder: Path) -> Layer:
    """Makes paths relative to the profile's folder. A model name that is not a path is left alone."""
    for name in layer.keys() & FILES:
        if isinstance(layer[name], Path):
            layer[name] = folder / expanded(layer[name])
    if "lora" in layer:
        layer["lora"] = tuple(folder / expanded(path) for path in layer["lora"])
    for name in layer.keys() & {"model", "draft"}:
        spec = layer[name].strip()
        if spec.lower() in ("", "none", "auto", "self") or "://" in spec or spec.startswith("~"):
            continue
        bare = re.sub(r":\w+$", "", spec)
        never_a_repo = bare.startswith(".") or (bare.lower().endswith(".gguf") and bare.count("/") < 2)
        if never_a_repo or "/" not in bare or (folder / bare).exists():
            layer[name] = str(folder / spec)
        elif Path(bare).exists() and not Path(bare).is_absolute():
            # The working folder has no say in what a profile means.
            layer[name] = f"hf.co/{spec}"
    return layer
