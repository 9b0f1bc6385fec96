"""The real command, as a process: through pipes, or on a pseudo-terminal."""

import json
import os
import pty
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tests.rigs import fork_server

DRAFTLINE = str(Path(sys.executable).with_name("draftline"))
_SOURCES = os.pathsep.join(str(Path(__file__).parents[2] / folder) for folder in ("cli", "scripts"))
BENCH = ("env", f"PYTHONPATH={_SOURCES}", sys.executable, "-P", "-m", "lab")
SECONDS = 300


def draftline(*arguments, stdin=b"", program=(DRAFTLINE,), **options):
    command = [*program, *map(str, arguments)]
    if (
        program == (DRAFTLINE,)
        and options.keys() <= {"cwd"}
        and (server := fork_server.for_this_environment())
    ):
        done = server.run(command, stdin, options.get("cwd"), SECONDS)
    else:
        done = subprocess.run(command, input=stdin, capture_output=True, timeout=SECONDS, **options)
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    return done


def json_of(*arguments, **options):
    done = draftline(*arguments, "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def assert_refused(done, *words, status=2):
    """One sentence on standard error, and nothing else anywhere."""
    assert (done.returncode, done.stdout) == (status, ""), done.stderr
    (line,) = done.stderr.splitlines()
    assert line.startswith("Error: ")
    assert line.endswith((".", "?"))
    for word in words:
        assert word in line, line


def on_terminal(*arguments):
    """Returns the exit status, and all that was sent to the terminal."""
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm-256color", "COLUMNS": "120"}
    command = [DRAFTLINE, *map(str, arguments)]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment) as child:
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # How Linux reports that the other end has closed.
            while chunk := os.read(ours, 65536):
                shown += chunk
    os.close(ours)
    return child.returncode, shown.decode()
