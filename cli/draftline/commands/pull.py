"""`draftline pull`."""

import json

from draftline.commands.options import for_engine, with_options


@with_options(["model", "draft", "offline", "json", "verbose"])
def pull(profile: str | None, flags: dict[str, object]) -> None:
    """Download (and convert) a pair, and print where it is.

    \b
    draftline pull -P llama-3.1-8b
    draftline pull -m owner/repo:Q8_0 --json
    """
    import draftline
    from draftline.settings.resolve import resolve
    from draftline.terminal.answer import write_answer
    from draftline.terminal.reporter import TerminalReporter

    model, draft = draftline.pull(profile, reporter=TerminalReporter(), **for_engine(flags))
    paths = {"model": str(model), "draft": draft and str(draft)}
    if resolve(profile, flags).json:
        print(json.dumps(paths), flush=True)
    else:
        write_answer(f"{role}: {path}\n" for role, path in paths.items() if path)
