"""Where the `draftline` command starts."""

import signal
import sys
from typing import NoReturn

from draftline import hasten_imports, refuse_windows
from draftline.errors import RunError, Terminated, terminate


def main() -> NoReturn:
    try:
        refuse_windows()
    except RunError as error:
        sys.exit(f"Error: {error}")
    hasten_imports()
    try:  # Even the imports can be interrupted.
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:  # A signal that nohup ignores stays ignored.
                signal.signal(number, terminate)
        from draftline.commands.app import app_for
        from draftline.commands.failures import exit_status

        sys.exit(exit_status(app_for(sys.argv[1:]), "draftline", sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
    except Terminated as ending:  # Die of the same signal, so that the parent process sees the cause.
        signal.signal(ending.args[0], signal.SIG_DFL)
        signal.raise_signal(ending.args[0])
        raise


if __name__ == "__main__":
    main()
