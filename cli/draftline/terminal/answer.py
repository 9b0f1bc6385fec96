"""The answer on standard output, and its one-line summary."""

import sys
from collections.abc import Iterable

from draftline.reply import Reply
from draftline.terminal.escape import inert


def write_answer(pieces: Iterable[str]) -> None:
    """Write each piece as it comes, and end the last line. A pipe gets the model's text untouched."""
    on_terminal = sys.stdout.isatty()
    last = "\n"
    try:
        for last in pieces:
            sys.stdout.write(inert(last.replace("\r", "")) if on_terminal else last)
            sys.stdout.flush()
    finally:
        if not last.endswith("\n"):
            print(flush=True)


def summary(reply: Reply) -> str:
    speed = f"{reply.tokens_per_second:.1f}" if reply.decode_seconds else "n/a"
    rate = f"{reply.accepted / reply.drafted:.0%}" if reply.drafted else "n/a"
    return (
        f"{reply.generated_tokens} token{'s' * (reply.generated_tokens != 1)}, {speed} tokens/s, "
        f"drafted {reply.drafted}, accepted {reply.accepted} ({rate}), seed {reply.seed}"
    )
