"""Where draftline runs. This is checked before anything is imported that only POSIX has."""

import sys

from draftline.errors import RunError


def refuse_windows() -> None:
    if sys.platform == "win32":
        raise RunError("draftline does not run on Windows itself: install it inside WSL (`wsl --install`).")
