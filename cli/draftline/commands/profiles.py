"""`draftline profiles`."""

import json
from typing import Annotated

import typer

from draftline.commands.options import profile_names, with_options
from draftline.commands.parsing import CarefulCommand
from draftline.errors import InputError
from draftline.settings.schema import OPTIONS, key

profiles = typer.Typer(name="profiles", help="List, explain and make profiles.")

_Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@profiles.command("list")
def list_profiles(as_json: _Json = False) -> None:
    """The bundled profiles and your own."""
    from draftline import folders
    from draftline.settings.profiles import available, load
    from draftline.terminal.table import print_table

    rows = []
    for name, path in sorted(available().items()):
        try:
            about = {"description": load(name)[-1].description}
        except InputError as error:
            about = {"error": str(error)}
        kind = "bundled" if path.parent == folders.bundled_profiles() else "personal"
        rows.append({"name": name, "kind": kind, "path": str(path), **about})
    if as_json:
        print(json.dumps(rows), flush=True)
    else:
        cells = [[row["name"], row["kind"], row.get("error") or row["description"]] for row in rows]
        print_table(["name", "", "description"], cells, figures=False)


@profiles.command()
def show(
    name: Annotated[str, typer.Argument(metavar="NAME|FILE", autocompletion=profile_names)],
    as_json: _Json = False,
) -> None:
    """Each final value of a profile, and where it came from."""
    from draftline.settings.resolve import origins
    from draftline.settings.saving import toml
    from draftline.terminal.table import print_table

    settings, decided = origins(name)
    values = json.loads(json.dumps({option: getattr(settings, option) for option in OPTIONS}, default=str))
    if as_json:
        files = {option: str(path) for option, path in decided.items()}
        shown = {key(option): {"value": values[option], "from": files.get(option)} for option in OPTIONS}
        print(json.dumps(shown), flush=True)
        return
    paths = list(dict.fromkeys(decided.values()))
    names = [path.name for path in paths]
    rows = []
    for option in sorted(OPTIONS, key=lambda option: option not in decided):
        path = decided.get(option)
        origin = "default" if path is None else path.name if names.count(path.name) == 1 else str(path)
        rows.append([key(option), "unset" if values[option] is None else toml(values[option]), origin])
    print_table(["key", "value", "from"], rows, figures=False)


@profiles.command(cls=CarefulCommand)
@with_options()
def new(
    profile: str | None,
    flags: dict[str, object],
    name: Annotated[str, typer.Argument(metavar="NAME|FILE")],
    description: Annotated[str, typer.Option(metavar="TEXT", help="What `profiles list` says of it.")] = "",
) -> None:
    """Save the options as a profile that extends -P, and print its path.

    \b
    draftline profiles new terse -P qwen3-8b --system "Answer in one sentence." --temp 0
    draftline profiles new french --prompt-template "Translate into French: {input}"
    """
    from pathlib import Path

    from draftline.settings import saving
    from draftline.settings.profiles import is_path
    from draftline.settings.resolve import check_flags, default_profile, resolve
    from draftline.terminal.answer import write_answer

    resolve(profile, flags)
    path, layer = saving.new_path(name), check_flags(flags)
    values: dict[str, object] = {"description": description}
    if profile is not None or "model" not in layer:
        parent = default_profile() if profile is None else profile
        values["extends"] = str(Path(parent).expanduser().absolute()) if is_path(parent) else parent
    saving.save(path, values | saving.written(layer))
    write_answer([str(path)])
