"""`draftline ps` and `draftline stop` show and unload the models that stay loaded between commands."""

import json
from typing import Annotated

import typer


def ps(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """List the models that run and chat have left loaded."""
    from draftline.commands.terminal.reporter import TerminalReporter
    from draftline.commands.terminal.table import print_table
    from draftline.storage.sockets import ask_all
    from draftline.text.sizes import duration, size

    rows = [row for answer in ask_all("ps") for row in answer]
    if as_json:
        return print(json.dumps(rows), flush=True)
    if not rows:
        return TerminalReporter().aside("No model is loaded.")
    cells = [
        [
            *(row["model"], row["draft"] or "none", str(row["pid"]), size(row["memory_bytes"])),
            "in use" if row["seconds_left"] is None else duration(row["seconds_left"]),
        ]
        for row in rows
    ]
    return print_table(["model", "draft", "pid", "memory", "time left"], cells, figures=False)


def stop() -> None:
    """Unload the models that run and chat have left loaded, and end their background process."""
    from draftline.storage.sockets import ask_all

    ask_all("stop")  # It returns when each has ended, which closes the connection.
