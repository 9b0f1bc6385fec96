"""Asks macOS about its CPU, of which Linux tells in /proc and /sys."""

import os
import subprocess


def sysctl(*names: str) -> dict[str, str]:
    """Returns the values of those names that this Mac knows."""
    path = f"{os.environ.get('PATH', '')}:/usr/sbin"
    try:
        done = subprocess.run(
            ["sysctl", "-i", *names],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            env={"PATH": path},
        )
    except OSError:
        return {}
    lines = (line.partition(": ") for line in done.stdout.splitlines())
    return {name: value for name, _, value in lines}
