"""With this folder on PYTHONPATH, draftline's own modules take Linux for macOS, and lose what that lacks."""

import builtins
import os
import sys

_usual_import = builtins.__import__


def _is_ours(scope):
    return "/cli/draftline/" in (scope or {}).get("__file__", "")


class _Sys:
    platform = "darwin"

    def __getattr__(self, name):
        return getattr(sys, name)

    def __setattr__(self, name, value):
        setattr(sys, name, value)


def _import(name, scope=None, inner=None, fromlist=(), level=0):
    return _Sys() if name == "sys" and _is_ours(scope) else _usual_import(name, scope, inner, fromlist, level)


def _hide_linux(event, arguments):
    """psutil stands for its own counterpart on a Mac, so it may still look."""
    if event == "open" and str(arguments[0]).startswith(("/proc/", "/sys/")):
        frame = sys._getframe(1)
        while frame and not _is_ours(frame.f_globals):
            frame = None if frame.f_globals["__name__"].startswith("psutil") else frame.f_back
        if frame:
            raise FileNotFoundError(2, "A Mac has no such file", arguments[0])


builtins.__import__ = _import
sys.addaudithook(_hide_linux)
for _name in (
    "sched_getaffinity",
    "posix_fadvise",
    "fdatasync",
    "pipe2",
    "memfd_create",
    "eventfd",
    "waitid",
):
    delattr(os, _name)
