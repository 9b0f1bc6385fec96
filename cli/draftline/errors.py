"""The errors that users see. Each message is one sentence that names the cause and the fix."""

import signal
from collections.abc import Iterable
from difflib import get_close_matches
from typing import NoReturn

WITHOUT_DRAFT = "Going on without the draft model."
CUT_SHORT = 3
"""The exit status when a limit ends an answer that is of no use unless it is whole, such as JSON."""


class DraftlineError(Exception):
    """Anything that draftline reports on purpose."""

    exit_status = 1


class InputError(DraftlineError):
    """Wrong options or input: running it again will not help."""

    exit_status = 2


class TooLongError(InputError):
    """A prompt that leaves no room in the context."""

    tokens = context_size = 0


class RunError(DraftlineError):
    """A failure while running: network, disk, memory or llama.cpp."""


class DeadEndError(RunError):
    """A reply cannot go on in any way that its grammar or schema allows."""


class NotFetchedError(RunError):
    """A model would have to be downloaded or converted, by a process that must not do so."""


class NoRoomError(RunError):
    """llama.cpp could not allocate a model's weights, its cache or its working memory."""


class WorkerError(RunError):
    """A worker is absent or lost. Its part of the model is gone, so no later request can be answered."""


class Terminated(BaseException):
    """The command got SIGTERM, or its terminal has closed. It tidies up as after Ctrl-C, and then ends."""


def terminate(number: int, _frame: object) -> NoReturn:
    """Handles SIGTERM and SIGHUP by raising `Terminated`."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # The shell sends another, which must not cut a save short.
    raise Terminated(number)


def suggestion(word: str, known: Iterable[str], otherwise: str) -> str:
    """Returns the end of an error message: "did you mean X?" for a near match, or else `otherwise`."""
    bare = {name.lstrip("-/"): name for name in known}
    near = get_close_matches(word.lstrip("-/"), bare, n=1, cutoff=0.72)
    return f"did you mean {bare[near[0]]}?" if near else f"{otherwise}."


def brief(error: BaseException) -> str:
    """Another library's error, cut down to fit inside one of our sentences."""
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    return text.strip().partition("\n")[0].rstrip(".")[:300] or type(error).__name__
