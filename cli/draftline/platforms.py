"""Checks that the platform is supported, before any POSIX-only module is imported."""

import sys

from draftline.errors import RunError


def refuse_windows() -> None:
    if sys.platform == "win32":
        raise RunError("draftline does not run on Windows itself: install it inside WSL (`wsl --install`).")
