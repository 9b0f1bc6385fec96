"""Where the `draftline` command starts."""

import sys
from typing import NoReturn


def main() -> NoReturn:
    try:  # Even the imports can be interrupted.
        from draftline.commands.app import app
        from draftline.commands.failures import exit_status

        sys.exit(exit_status(app, "draftline", sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
