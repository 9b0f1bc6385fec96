"""`scripts/bench reference`: docs/commands.md, from the same definitions as `--help`."""

import inspect
from collections.abc import Iterator
from typing import Any

import typer

from draftline.commands.app import app_for
from draftline.settings.llama_flags import llama_flags
from draftline.settings.schema import OPTIONS, key

_INTRODUCTION = """# Commands

<!-- Written by `scripts/bench reference > docs/commands.md`. Change the help texts, not this page. -->

This page has what `draftline COMMAND --help` prints. [Prompts and output](usage.md), [Chat](chat.md),
[Batch](batch.md), [Server](serve.md) and [Benchmarks](benchmarks.md) explain more.
"""


def reference() -> None:
    """Print the reference of every command and option."""
    print(page(), end="")


def page() -> str:
    root = typer.main.get_command(app_for())
    commands = dict(_leaves(root, "draftline"))
    shared = [one for one in commands["draftline profiles new"].params if _is_shared(one)]
    lines = [_INTRODUCTION, "## draftline\n", *_table(root.params)]
    for name, command in commands.items():
        about, _, examples = inspect.cleandoc(command.help).partition("\b")
        arguments = [
            one.metavar if one.required else f"[{one.metavar}]"
            for one in command.params
            if one.param_type_name == "argument"
        ]
        lines += [f"## {' '.join([name, *arguments])}\n", f"{about.strip()}\n"]
        if examples:
            lines.append(f"```sh{examples}\n```\n")
        lines += _table([one for one in command.params if not _is_shared(one)])
        lines += _which(shared, {one.name for one in command.params if _is_shared(one)})
    lines.append("## Shared options\n\nEach long name is also a [profile](profiles.md) key.\n")
    for panel in dict.fromkeys(one.rich_help_panel for one in shared):
        lines += [f"### {panel}\n", *_table([one for one in shared if one.rich_help_panel == panel])]
    return "\n".join([*lines, *_llama_flags()])


def _llama_flags() -> list[str]:
    rows: dict[tuple[str, str], list[str]] = {}
    for spelling, flag in llama_flags().items():
        ours = f"`{flag.meaning.removesuffix('={}')}`"
        texts = {
            "alias": f"The same as {ours}.",
            "applied": f"Goes into {ours}.",
            "read": f"Is read into {ours}.",
            "not-needed": f"Not needed: {flag.meaning}.",
            "not-supported": f"Not supported: {flag.meaning}.",
        }
        rows.setdefault((flag.kind, texts[flag.kind]), []).append(f"`{spelling}`")
    table = (f"| {', '.join(spellings)} | {text} |" for (_, text), spellings in rows.items())
    return ["## llama.cpp's flags\n", "| flag | in draftline |", "|---|---|", *table, ""]


def _leaves(command: Any, name: str) -> Iterator[tuple[str, Any]]:
    if not hasattr(command, "commands"):
        yield name, command
    for word, below in getattr(command, "commands", {}).items():
        yield from _leaves(below, f"{name} {word}")


def _is_shared(parameter: Any) -> bool:
    return parameter.name in (*OPTIONS, "profile")


def _which(shared: list[Any], taken: set[str]) -> list[str]:
    flags = {one.name: f"`--{key(one.name)}`" for one in shared}
    if len(taken) < len(flags) / 2:
        some = ", ".join(flag for name, flag in flags.items() if name in taken)
        return [f"Of the [shared options](#shared-options), it takes {some}.\n"] if some else []
    missing = ", ".join(flag for name, flag in flags.items() if name not in taken)
    return [f"It takes the [shared options](#shared-options){f', except {missing}' if missing else ''}.\n"]


def _table(parameters: list[Any]) -> list[str]:
    rows = []
    for one in parameters:
        if one.help and not one.hidden:
            is_option = one.param_type_name == "option"
            flags = ", ".join([*sorted(one.opts, key=len), *one.secondary_opts]) if is_option else ""
            spelt = f"{flags} {one.metavar or ''}".strip().replace("|", "\\|")
            default = f" Default: {one.default}." if one.default else ""
            rows.append(f"| `{spelt}` | {one.help}{default} |")
    return ["| | |", "|---|---|", *rows, ""] if rows else []
