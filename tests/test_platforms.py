"""Machines that draftline cannot run on say so in one sentence."""

import subprocess
import sys

import pytest

from tests.rigs.process import assert_refused, draftline

WINDOWS = """
import signal, sys
sys.platform = "win32"
sys.modules.update(dict.fromkeys(["fcntl", "resource", "termios", "pty", "tty", "pwd"]))
del signal.SIGHUP
"""


@pytest.mark.parametrize("arguments", [["run", "Hi"], ["--help"]])
def test_windows_is_sent_to_wsl(arguments):
    program = [sys.executable, "-c", f"{WINDOWS}\nfrom draftline.__main__ import main\nmain()"]
    assert_refused(draftline(*arguments, program=program), "WSL", status=1)


def test_the_library_says_the_same():
    done = draftline(program=[sys.executable, "-c", f"{WINDOWS}\nfrom draftline import Engine"])
    assert "RunError: draftline does not run on Windows itself" in done.stderr.splitlines()[-1]


@pytest.mark.skipif(sys.platform != "linux", reason="it links as GNU's linker does, and a Mac has no CUDA")
@pytest.mark.parametrize(
    "command", [("run", "Hi", "-m", "m.gguf"), ("check", "-m", "m.gguf"), ("worker", "--port", 0)]
)
@pytest.mark.parametrize(
    ("missing", "words"), [("libcudart.so.0", "CUDA runtime"), ("libother.so.0", "again")]
)
def test_a_build_that_needs_a_library_which_is_not_here(tmp_path, monkeypatch, command, missing, words):
    compile_library = ["cc", "-shared", "-xc", "/dev/null", "-xnone", "-Wl,--no-as-needed"]
    subprocess.run([*compile_library, f"-Wl,-soname,{missing}", "-o", tmp_path / "gone.so"], check=True)
    subprocess.run([*compile_library, tmp_path / "gone.so", "-o", tmp_path / "libllama.so"], check=True)
    monkeypatch.setenv("LLAMA_CPP_LIB_PATH", str(tmp_path))
    assert_refused(draftline(*command), missing, words, status=1)
