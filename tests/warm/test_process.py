"""The background process: when it starts and ends, who can reach it, and `ps` and `stop`."""

import os
import shutil
import signal
import socket
import stat
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from unittest.mock import MagicMock

import psutil
import pytest

import draftline as package
from draftline import Engine
from draftline.placement import memory
from draftline.storage import folders, sockets
from draftline.warm import identity, visit
from tests.rigs.process import DRAFTLINE, assert_refused, draftline, json_of

HI = ("Hi", "-n", 3, "--no-stats")


def test_ps_and_stop(run, warm, main_gguf, draft_gguf):
    assert (json_of("ps"), draftline("stop").returncode, sockets.folder().exists()) == ([], 0, False)
    assert draftline("ps").stderr == "No model is loaded.\n"
    draftline(*run, *HI)
    warm.until(lambda: warm.rows()[0]["seconds_left"])
    (row,) = json_of("ps")
    assert (row["model"], row["draft"], [row["pid"]]) == (str(main_gguf), str(draft_gguf), warm.pids())
    assert row["memory_bytes"] > main_gguf.stat().st_size
    assert 200 < row["seconds_left"] <= 300
    assert f"{row['pid']}" in draftline("ps").stdout.splitlines()[-1]
    assert draftline("stop").returncode == 0
    assert [*sockets.folder().iterdir()] == []
    warm.until(lambda: warm.has_ended(row["pid"]))


def test_it_says_once_that_the_model_stays(run):
    folders.cache("warm-models-explained.json").unlink()
    (line,) = draftline(*run, *HI).stderr.splitlines()
    assert "stays loaded for 5 min" in line
    assert "`draftline stop`" in line
    assert draftline(*run, *HI).stderr == ""


def test_it_ends_with_its_last_model(run, warm, own_model):
    assert draftline(*run, *HI, "--keep-alive", "1s").returncode == 0
    warm.until(lambda: not warm.pids())
    assert draftline("run", "-m", own_model, *HI).returncode == 0
    (pid,) = warm.pids()
    own_model.unlink()
    warm.until(lambda: warm.has_ended(pid))
    own_model.write_bytes(b"GGUF, but no more")
    assert draftline("run", "-m", own_model, *HI).returncode == 2
    warm.until(lambda: not warm.pids())


def test_the_flag_overrides_the_variable_which_overrides_a_profile(run, warm, monkeypatch, tmp_path):
    def left(*options):
        assert draftline(*run, *HI, "-P", profile, *options).returncode == 0
        warm.until(lambda: warm.rows()[0]["seconds_left"])
        return round(warm.rows()[0]["seconds_left"] / 600)

    (profile := tmp_path / "long.toml").write_text('keep-alive = "1h30m"')
    assert left() == 9
    monkeypatch.setenv("DRAFTLINE_KEEP_ALIVE", "1200")
    assert (left(), left("--keep-alive", "30M")) == (2, 3)
    monkeypatch.setenv("DRAFTLINE_KEEP_ALIVE", "soon")
    assert_refused(draftline(*run, *HI), "DRAFTLINE_KEEP_ALIVE must be a time", "90s")
    for wrong in ("-1", "5 days", "inf", "9999h"):
        assert_refused(draftline(*run, *HI, f"--keep-alive={wrong}"), "--keep-alive must be a time")


def test_nothing_starts_for_python_for_0_or_for_a_log(run, warm, main_gguf):
    with Engine(model=main_gguf) as engine:
        engine.generate("Hi", max_tokens=1)
    assert draftline(*run, *HI, "--keep-alive", 0).stderr == ""
    said = draftline(*run, *HI, "-v", "--keep-alive", "1m").stderr
    assert "--keep-alive changes nothing here" in said
    assert "llama_model_loader" in said
    assert not sockets.folder().exists()


def test_ten_commands_at_once_share_one_process_and_one_load(run, warm):
    with ThreadPoolExecutor(10) as threads:
        done = list(threads.map(lambda _: draftline(*run, *HI), range(10)))
    assert {(one.returncode, one.stdout, one.stderr) for one in done} == {(0, done[0].stdout, "")}
    assert len(warm.rows()) == 1
    listening = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if any(str(sockets.folder()) in one.laddr for one in process.net_connections("unix")):
                listening.append(process.pid)
    assert listening == warm.pids()


def test_it_is_private_and_holds_nothing_of_the_command(run, warm):
    ours, theirs = os.pipe()
    subprocess.run(
        [DRAFTLINE, *map(str, (*run, "My secret", "-n", 1))],
        pass_fds=[theirs],
        input=b"",
        capture_output=True,
        check=True,
    )
    os.close(theirs)
    with os.fdopen(ours) as inherited:
        assert inherited.read() == ""
    (pid,) = warm.pids()
    assert stat.S_IMODE(sockets.folder().stat().st_mode) == 0o700
    assert (os.getsid(pid), "secret" in str(psutil.Process(pid).cmdline())) == (pid, False)
    assert {one.family for one in psutil.Process(pid).net_connections("all")} == {socket.AF_UNIX}


@pytest.mark.parametrize("flaw", ["open to others", "a link", "a file"])
def test_a_folder_that_is_not_private_is_not_used(run, warm, tmp_path, flaw):
    if flaw == "a link":
        (tmp_path / "elsewhere").mkdir(0o700)
        sockets.folder().symlink_to(tmp_path / "elsewhere")
    elif flaw == "a file":
        sockets.folder().touch()
    else:
        sockets.folder().mkdir()
        sockets.folder().chmod(0o755)
    done = draftline(*run, *HI)
    assert (done.returncode, done.stdout) == (0, draftline(*run, *HI, "--keep-alive", 0).stdout)
    assert "is not a folder of yours alone" in done.stderr
    assert (warm.pids(), json_of("ps")) == ([], [])


@pytest.mark.parametrize(("number", "note"), [(signal.SIGKILL, ""), (signal.SIGSTOP, "silent for 5 s")])
def test_a_process_that_is_killed_or_hangs_is_replaced(run, warm, number, note):
    expected = draftline(*run, *HI).stdout
    pid = warm.signal(number)
    done = draftline(*run, *HI)
    assert (done.stdout, bool(done.stderr), note in done.stderr) == (expected, bool(note), True)
    assert warm.has_ended(pid)
    assert (draftline(*run, *HI).stderr, len(warm.rows())) == ("", 1)


def test_a_command_answers_if_the_process_cannot_start(run, warm, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\nif 'draftline.warm.host' in sys.orig_argv: os._exit(1)"
    )
    expected = draftline(*run, *HI, "--keep-alive", 0).stdout
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), os.pathsep)
    done = draftline(*run, *HI)
    assert (done.returncode, done.stdout, done.stderr.count("does without")) == (0, expected, 1)


def test_an_answer_that_is_stuck_ends_the_process(monkeypatch):
    monkeypatch.setattr(visit, "_STUCK_BEATS", 3)
    ended, (ours, theirs) = threading.Event(), socket.socketpair()
    guest = visit.Visit(theirs, MagicMock(), ended.set)
    guest._engine = MagicMock()
    guest._engine.stream().pieces.side_effect = lambda: [] * ended.wait(30)
    (thread := threading.Thread(target=guest.run)).start()
    channel = sockets.Channel(ours)
    assert not ended.wait(0.6)  # Idle is not stuck.
    channel.send("stream", "Hi", {"accept": "exact", "strategy": "auto"})
    assert ended.wait(20)
    channel.close()
    thread.join()


def test_another_version_has_a_process_of_its_own(run, warm, tmp_path, monkeypatch):
    root = Path(package.__file__).parent
    shutil.copytree(root, tmp_path / "draftline")
    shutil.copytree(folders.bundled_profiles(), tmp_path / "draftline" / "profiles")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert json_of(*run, *HI)["seed"] == 3
    output = tmp_path / "draftline" / "engine" / "output.py"
    output.write_text(output.read_text().replace("seed=job.sampler.seed", "seed=77"))
    assert json_of(*run, *HI)["seed"] == 77
    assert len(warm.pids()) == 2
    draftline("stop")
    assert warm.pids() == []


def test_only_what_could_matter_makes_an_environment_another(monkeypatch, tmp_path):
    def with_variable(name, value):
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            return identity.of_surroundings()

    usual = identity.of_surroundings()
    for name in (
        "XDG_CACHE_HOME",
        "HF_HUB_CACHE",
        "HF_HUB_OFFLINE",
        "GGML_ANY",
        "CUDA_VISIBLE_DEVICES",
        "TZ",
    ):
        assert with_variable(name, "/other") != usual, name
    for name in ("PWD", "TERM", "TMUX_PANE", "SSH_TTY", "COLUMNS", "LANG", "DRAFTLINE_PROFILE"):
        assert with_variable(name, "other") == usual, name
    here = with_variable("HF_HOME", "relative")
    monkeypatch.chdir(tmp_path)
    assert (
        here != with_variable("HF_HOME", "relative") == with_variable("HF_HOME", str(tmp_path / "relative"))
    )


def test_a_long_runtime_folder_is_passed_over(monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        (long := tmp_path / ("x" * 80)).mkdir()
        patch.setenv("XDG_RUNTIME_DIR", str(long))
        assert len(str(sockets.path_for("a" * 16))) < 104


def test_any_engine_that_lacks_memory_has_idle_models_unloaded(run, warm, main_gguf, monkeypatch):
    draftline(*run, *HI)
    warm.until(lambda: warm.rows()[0]["seconds_left"])
    Engine(model=main_gguf).close()
    assert len(warm.rows()) == 1
    monkeypatch.setattr(memory, "available", lambda: 0 if warm.rows() else memory.total())
    with Engine(model=main_gguf) as engine:
        assert (warm.rows(), engine.generate("Hi", max_tokens=1).kernels) == ([], True)
