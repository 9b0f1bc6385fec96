"""Makes a profile that works on another machine, as it needs none of its author's profiles or folders."""

import os
from dataclasses import replace
from pathlib import Path

from draftline.reporting import Reporter
from draftline.settings import profiles, saving
from draftline.settings.resolve import origins
from draftline.settings.schema import FILES, OPTIONS, Settings, key
from draftline.text.files import Text, read_setting

_INLINED = ("grammar", "json_schema", "tools")
_UNDONE = {"draft": "none", "system": "", "prompt": "", "prompt_template": ""}


def portable(settings: Settings, parent: str | None, path: Path, reporter: Reporter) -> dict[str, object]:
    """The keys and values for a file at `path`. It extends only a bundled ancestor of `parent`."""
    chain = profiles.load(parent, settings.encoding) if parent else []
    bundled = [one.path for one in chain if profiles.is_bundled(one.path)]
    base = origins(str(bundled[-1]))[0] if bundled else Settings()
    for name in _INLINED:
        if isinstance(file := getattr(settings, name), Path):
            text = Text(read_setting(file, f"--{key(name)} file", settings.encoding))
            settings = replace(settings, **{name: text})  # type: ignore[arg-type]
    layer = {
        name: getattr(settings, name)
        for name in OPTIONS
        if getattr(settings, name) != getattr(base, name) or name in settings.chosen - base.chosen
    }
    if layer.keys() & {"draft_max", "draft_min", "draft_p_min"}:  # By themselves they would select fixed.
        layer["strategy"] = settings.strategy
    if settings.lenience is None:
        layer.pop("lenience", None)
    values = saving.written(
        layer | {name: text for name, text in _UNDONE.items() if layer.get(name, "") is None}
    )

    needed: list[str] = []

    def relative(value: object) -> object:
        if isinstance(value, list):
            return [*map(relative, value)]
        if not (isinstance(value, str) and value.startswith("/")):
            return value
        needed.append(near := os.path.relpath(value, path.absolute().parent))
        return near if near.startswith("../") else f"./{near}"

    for name in {*FILES, "model", "draft", "lora"} - {*_INLINED}:
        if key(name) in values:
            values[key(name)] = relative(values[key(name)])
    if needed:
        reporter.note(
            f"Whoever uses {path} also needs these, in the same place beside it: {', '.join(sorted(needed))}."
        )
    return ({"extends": bundled[-1].stem} if bundled else {}) | values
