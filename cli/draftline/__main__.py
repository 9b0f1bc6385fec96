"""Where the `draftline` command starts."""

import gc
import sys
from types import ModuleType
from typing import NoReturn


def main() -> NoReturn:
    # Starting makes many objects and frees few, so frequent collections would only delay the first token.
    gc.set_threshold(50_000)
    # llama-cpp-python's own high-level API, which we never use, takes a tenth of a second to import.
    sys.modules.setdefault("llama_cpp.llama", ModuleType("llama_cpp.llama"))
    try:  # Even the imports can be interrupted.
        from draftline.commands.app import app
        from draftline.commands.failures import exit_status

        sys.exit(exit_status(app, "draftline", sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
