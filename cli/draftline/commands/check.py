"""`draftline check`."""

import json
from dataclasses import asdict

import typer

from draftline.commands.options import with_options
from draftline.settings.schema import OPTIONS


@with_options(
    [
        name
        for name, option in OPTIONS.items()
        if name == "json" or (option.scope == "engine" and "prompt_cache" not in name)
    ]
)
def check(profile: str | None, flags: dict[str, object]) -> None:
    """Say whether a pair will work here, and why. No weights are downloaded.

    \b
    draftline check -P llama-3.3-70b
    draftline check -m owner/repo:Q4_K_M -md auto -c 16384
    """
    from draftline.commands.terminal.answer import write_answer
    from draftline.commands.terminal.reporter import TerminalReporter
    from draftline.commands.terminal.table import print_table
    from draftline.placement.checkup import check_pair
    from draftline.settings.resolve import resolve

    settings = resolve(profile, flags)
    checkup = check_pair(settings, TerminalReporter())
    if settings.json:
        findings = [asdict(finding) for finding in checkup.findings]
        print(
            json.dumps({"ok": not checkup.exit_status, "verdict": checkup.verdict, "checks": findings}),
            flush=True,
        )
    else:
        rows = [[finding.name, finding.status, finding.reason.strip()] for finding in checkup.findings]
        print_table(["check", "", "reason"], rows, figures=False)
        write_answer([f"\n{checkup.verdict}"])
    raise typer.Exit(checkup.exit_status)
