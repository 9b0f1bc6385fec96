"""Makes settings mean the same in another process, which has its own folder and none of this one's pipes."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from draftline.models.spec import HubSpec, LocalFolder, parse
from draftline.settings.resolve import as_options
from draftline.settings.schema import Settings
from draftline.text.files import Text, read_setting

_ROLES = {
    "grammar": "grammar",
    "json_schema": "JSON schema",
    "tools": "list of tools",
    "chat_template": "chat template",
    "prediction": "prediction",
}
_OF_THIS_PROCESS = ("/dev/fd/", "/dev/std", "/proc/")


def objection(settings: Settings) -> str | None:
    """Returns why these settings can be run only by the command itself, if that is so."""
    if settings.verbose:
        return "-v shows the log of this command's own process"
    if settings.rpc:
        return "a worker has one client at a time"
    if any(
        str(name).startswith(_OF_THIS_PROCESS) for name in (settings.model, settings.draft, *settings.lora)
    ):
        return "only this command can open its files"
    return None


def settings_of(settings: Settings) -> Settings:
    draft = settings.draft
    if draft and draft.strip().lower() not in ("auto", "self") and settings.drafts_with("model"):
        draft = _anchored(draft)
    elif draft and Path(draft).exists():  # It is not needed yet, so a wrong name is no error yet.
        draft = str(Path(draft).absolute())
    files = {
        name: value for name, value in options_of(as_options(settings, "request")).items() if name in _ROLES
    }
    lora = tuple(path.absolute() for path in settings.lora)
    return replace(settings, model=_anchored(settings.model or ""), draft=draft, lora=lora, **files)


def options_of(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a request's options with the contents of each file in place of its path."""
    read = {**options}
    for name, role in _ROLES.items():
        if isinstance(path := options.get(name), Path):
            if name == "chat_template":
                from draftline.text.prompts import read_template  # Slow to import.

                read_template(path, options.get("encoding"))  # It has its own advice for a missing file.
            read[name] = text = Text(read_setting(path, role, options.get("encoding")))
            text.path = path
    return read


def _anchored(name: str) -> str:
    if isinstance(spec := parse(name), HubSpec):
        return name
    return f"{spec.path.absolute()}{f':{spec.quant}' if isinstance(spec, LocalFolder) and spec.quant else ''}"
