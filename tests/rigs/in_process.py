"""Runs a command inside the test's own process, which saves its start and the import of the Hub's client.

Signals, terminals and output from native code need a real process: see `process.py`.
"""

import io
import json
import logging
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from importlib import reload
from unittest.mock import patch

import huggingface_hub
from huggingface_hub import constants as hub_settings

from draftline.commands.app import app_for
from draftline.commands.failures import exit_status


def draftline(*arguments, stdin=b"", app=None):
    words, output, errors = [*map(str, arguments)], io.StringIO(), io.StringIO()
    with ExitStack() as undo:
        typed = undo.enter_context(tempfile.TemporaryFile("w+"))
        os.pwrite(typed.fileno(), stdin, 0)
        undo.enter_context(patch.multiple(sys, stdin=typed, stdout=output, stderr=errors))
        undo.enter_context(patch.object(logging.getLogger("draftline"), "handlers", []))
        undo.enter_context(patch.dict(os.environ, HF_HUB_DISABLE_TELEMETRY="1"))
        undo.callback(vars(hub_settings).update, dict(vars(hub_settings)))
        reload(hub_settings)  # It reads the environment as it is imported.
        undo.callback(huggingface_hub.close_session)
        status = exit_status(app or app_for(words), "draftline", words)
    return subprocess.CompletedProcess(words, status, output.getvalue(), errors.getvalue())


def json_of(*arguments, **options):
    done = draftline(*arguments, "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)
