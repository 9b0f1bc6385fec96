"""`draftline profiles` lists, shows, makes, edits and removes profiles."""

import json
from pathlib import Path
from typing import Annotated

import typer

from draftline.commands.options import option, profile_names, with_options
from draftline.commands.parsing import CarefulCommand
from draftline.errors import InputError
from draftline.settings.schema import OPTIONS, key

profiles = typer.Typer(
    name="profiles", help="List, show, make, edit and remove profiles, which are named sets of options."
)

_Json = Annotated[bool, option("--json", "Print JSON.")]
_Name = Annotated[str, typer.Argument(metavar="NAME|FILE", autocompletion=profile_names)]


@profiles.command("list")
def list_profiles(as_json: _Json = False) -> None:
    """List the profiles that come with draftline, and your own."""
    from draftline.commands.terminal.table import print_table
    from draftline.settings.profiles import available, is_bundled, load

    rows = []
    for name, path in sorted(available().items()):
        try:
            about = {"description": load(name)[-1].description}
        except InputError as error:
            about = {"error": str(error)}
        kind = "bundled" if is_bundled(path) else "personal"
        rows.append({"name": name, "kind": kind, "path": str(path), **about})
    if as_json:
        print(json.dumps(rows), flush=True)
    else:
        cells = [[row["name"], row["kind"], row.get("error") or row["description"]] for row in rows]
        print_table(["name", "", "description"], cells, figures=False)


@profiles.command()
def show(name: _Name, as_json: _Json = False) -> None:
    """Show the value that a profile gives each option, and the file that it comes from."""
    from draftline.commands.terminal.table import print_table
    from draftline.settings.resolve import origins
    from draftline.settings.saving import toml

    settings, decided = origins(name)
    values = json.loads(json.dumps({one: getattr(settings, one) for one in OPTIONS}, default=str))
    if as_json:
        shown = {key(one): {"value": values[one], "from": decided.get(one)} for one in OPTIONS}
        print(json.dumps(shown, default=str), flush=True)
        return
    names = [path.name for path in set(decided.values())]
    rows = []
    for one in sorted(OPTIONS, key=lambda one: one not in decided):
        path = decided.get(one)
        origin = "default" if path is None else path.name if names.count(path.name) == 1 else str(path)
        rows.append([key(one), "unset" if values[one] is None else toml(values[one]), origin])
    print_table(["key", "value", "from"], rows, figures=False)


@profiles.command(cls=CarefulCommand)
@with_options()
def new(
    profile: str | None,
    flags: dict[str, object],
    name: Annotated[str, typer.Argument(metavar="NAME|FILE")],
    description: Annotated[str, option("--description TEXT", "What `profiles list` says of it.")] = "",
) -> None:
    """Save the options as a profile that extends -P, and print its path.

    Given the path of a .toml file, it writes one that also works on a colleague's machine.

    \b
    draftline profiles new terse -P qwen3-8b --system "Answer in one sentence." --temp 0
    draftline profiles new french --prompt-template "Translate into French: {input}"
    """
    from draftline.commands.terminal.answer import write_answer
    from draftline.commands.terminal.reporter import TerminalReporter
    from draftline.settings import saving, sharing
    from draftline.settings.profiles import is_path
    from draftline.settings.resolve import check_flags, default_profile, resolve

    settings = resolve(profile, flags)
    path, layer = saving.new_path(name), check_flags(flags)
    parent = profile if profile is not None or "model" in layer else default_profile()
    if is_path(name):
        values = sharing.portable(settings, parent, path, TerminalReporter())
    else:
        parent = str(Path(parent).expanduser().absolute()) if parent and is_path(parent) else parent
        values = ({"extends": parent} if parent else {}) | saving.written(layer)
    saving.save(path, {"description": description, **values})
    write_answer([str(path)])


@profiles.command()
def edit(name: _Name) -> None:
    """Open a profile in your editor, and check it afterwards. Of a bundled one, you get your own version."""
    from draftline.commands.terminal import desktop
    from draftline.commands.terminal.answer import write_answer
    from draftline.settings import saving
    from draftline.settings.profiles import is_bundled, path_of
    from draftline.settings.resolve import origins

    path, new = path_of(name), None
    if is_bundled(path):
        path = saving.new_path(stem := path.stem)
        saving.save(path, {"description": f"My own {stem}", "extends": stem})
        new = path.read_bytes()
    try:
        desktop.edit(path)
    except InputError:
        if new and path.read_bytes() == new:  # It would shadow the bundled one for nothing.
            path.unlink()
        raise
    origins(str(path))
    write_answer([str(path)])


@profiles.command("rm")
def remove(name: _Name, yes: Annotated[bool, option("-y --yes", "Do not ask.")] = False) -> None:
    """Delete one of your own profiles, after asking."""
    from draftline.commands.terminal.reporter import TerminalReporter
    from draftline.settings.profiles import extenders_of, is_bundled, is_path, is_profile, path_of
    from draftline.storage import folders

    reporter, path = TerminalReporter(), path_of(name)
    if is_bundled(path):
        raise InputError(f"{name} comes with draftline, and cannot be deleted: name a profile of your own.")
    if not (path.is_file() and (is_profile(path) or not is_path(name))):
        raise InputError(f"{path} is not a profile's file: check its path.")
    if children := extenders_of(path):
        raise InputError(f"{name} is extended by {', '.join(children)}: change or delete that first.")
    # If it is a link into a folder of dotfiles, only the link goes.
    own = folders.personal_profiles().glob("*.[tT][oO][mM][lL]")
    path = (
        Path(name).expanduser()
        if is_path(name)
        else max(one for one in own if one.stem.lower() == name.lower())
    )
    if yes or reporter.confirms(f"Delete {path}?"):
        path.unlink()
        reporter.aside(f"Deleted {path}")
