"""`draftline models` lists and removes the models on disk."""

import json
from typing import Annotated

import typer

models = typer.Typer(name="models", help="List and remove the models on disk.")


@models.command("list")
def list_models(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """List what has been downloaded or converted, and the prompt cache, with their sizes."""
    from draftline.commands.terminal.table import print_table
    from draftline.models.inventory import entries
    from draftline.text.sizes import size

    found = entries()
    if as_json:
        rows = [
            {"spec": one.spec, "kind": one.kind, "bytes": one.size, "path": str(one.files[0])}
            for one in found
        ]
        print(json.dumps(rows), flush=True)
    else:
        cells = [[one.spec, one.kind, size(one.size)] for one in found]
        print_table(["model", "", "size"], [*cells, ["in all", "", size(sum(one.size for one in found))]])


@models.command("rm")
def remove_models(
    spec: Annotated[
        str, typer.Argument(metavar="SPEC", help="As listed, or a repo for all that is kept of it.")
    ],
    yes: Annotated[bool, typer.Option("-y", "--yes", help="Do not ask.")] = False,
) -> None:
    """Delete a model from the caches, after asking.

    \b
    draftline models rm owner/repo:Q8_0 --yes
    draftline models rm prompt-cache
    """
    from draftline.commands.terminal.reporter import TerminalReporter
    from draftline.models.inventory import matching, remove
    from draftline.storage.sockets import ask_all
    from draftline.text.sizes import size

    reporter, found = TerminalReporter(), matching(spec)
    if not found:
        reporter.aside(f"{spec} is empty already.")
        return
    total = size(sum(entry.size for entry in found))
    if not yes:
        for entry in found:
            reporter.say(f"{entry.spec} ({entry.kind}, {size(entry.size)})")
        if not reporter.confirms(f"Delete {total}?"):
            return
    ask_all("unload", [str(path) for entry in found for path in entry.files])
    for entry in found:
        remove(entry)
    reporter.aside(f"Deleted {total}.")
