"""`draftline check` says whether a pair will work here."""

import json

import typer

from draftline.commands.options import with_options
from draftline.settings.schema import OPTIONS

_USED = {name for name, one in OPTIONS.items() if one.scope == "engine" and "prompt_cache" not in name}


@with_options([name for name in OPTIONS if name in _USED or name == "json"])
def check(profile: str | None, flags: dict[str, object]) -> None:
    """Say whether a pair will work here, and why. No weights are downloaded.

    \b
    draftline check -P llama-3.3-70b
    draftline check -m owner/repo:Q4_K_M -md auto -c 16384
    """
    from draftline.commands.terminal.answer import write_answer
    from draftline.commands.terminal.reporter import TerminalReporter
    from draftline.commands.terminal.table import print_table
    from draftline.placement.check import PairCheck
    from draftline.settings.resolve import resolve

    settings = resolve(profile, flags)
    found = PairCheck(settings, TerminalReporter())
    if settings.json:
        checks = [finding._asdict() for finding in found.findings]
        result = {"ok": not found.exit_status, "verdict": found.verdict, "checks": checks}
        print(json.dumps(result), flush=True)
    else:
        rows = [[finding.name, finding.status, finding.reason.strip()] for finding in found.findings]
        print_table(["check", "", "reason"], rows, figures=False)
        write_answer([f"\n{found.verdict}"])
    raise typer.Exit(found.exit_status)
