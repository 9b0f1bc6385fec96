"""Reads a whole batch file before the first answer, so that a flaw in it is not found hours later."""

from draftline.batch.rows import Rows
from draftline.errors import InputError
from draftline.reporting import Reporter
from draftline.settings.schema import OPTIONS, Settings
from draftline.text.wrapping import INPUT


def survey(rows: Rows, settings: Settings, reporter: Reporter, *, needs_system: bool) -> None:
    """With `needs_system`, it is an error if every row would replace `--system` with its own."""
    options, guesses, usable, first_error = set(), set(), 0, ""
    own_systems, system_key = 0, ""
    for row in rows:
        options |= OPTIONS.keys() - {"encoding"} & {name.replace("-", "_") for name in row.other_keys}
        guesses.add(row.guess)
        usable, first_error = usable + (not row.error), first_error or row.error
        own_systems, system_key = own_systems + (row.system is not None), system_key or row.system_key
    unknown = ", ".join(f"{{{name}}}" for name in rows.not_filled_in)
    if unknown and INPUT not in (settings.prompt_template or "") and not rows.filled_in:
        raise InputError(
            f"The template has neither {INPUT} nor a column of the file, only {unknown}: correct it."
        )
    if not usable:
        raise InputError(f"The batch file has no usable prompt. {first_error or 'Write one a line.'}")
    if unknown:
        reporter.note(f"The file has no column for {unknown}, so that stays in the template as it is.")
    for guess in sorted(filter(None, guesses)):
        reporter.note(f"The rows are read as {guess}.")
    if options:
        reporter.note(
            f"A row cannot set {', '.join(sorted(options))}: give that as an option, or in the profile."
        )
    if settings.system and own_systems:
        clash = f"The file's column {system_key} replaces -s (--system) in {own_systems:,} of {usable:,} rows"
        if needs_system and own_systems == usable:
            raise InputError(f"{clash}: rename the column if it is data, or leave out -s.")
        reporter.note(f"{clash}. If that column is data, rename it.")
