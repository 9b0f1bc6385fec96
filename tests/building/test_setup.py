"""What scripts/setup does while llama.cpp builds. A stand-in for pip spares these tests the build itself."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pyte
import pytest

from building import install
from building.jobs import Jobs
from building.progress import Display, Task
from tests.rigs import tiny
from tests.rigs.process import json_of

SOURCES = os.pathsep.join(str(Path(__file__).parents[2] / folder) for folder in ("cli", "scripts"))
PREFETCH = """
import runpy, sys
sys.modules["llama_cpp"] = None  # It is not installed yet.
runpy.run_module("building.prefetch", run_name="__main__")
"""
PIP = """
import os, pathlib, sys, time, zipfile
here, words = pathlib.Path(__file__).parent, sys.argv[1:]
print(*words, file=open(here / "calls", "a"), flush=True)
if words[0] == "wheel":
    if os.environ.get("BROKEN"):
        sys.exit("c++: not found")
    print(f"built with {os.environ['CMAKE_ARGS']}", file=open(here / "calls", "a"), flush=True)
    if any(one in os.environ["CMAKE_ARGS"] for one in os.environ.get("FAILING", "").split()):
        sys.exit("  CMake Error at a.cmake:1 (message):\\n    Could NOT find\\n    the toolkit.  Call Stack")
    deadline = time.monotonic() + 120
    while (awaited := os.environ.get("AWAITED")) and not any(here.rglob(awaited)):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    is_stale = os.environ.get("STALE") and "--no-cache-dir" not in words
    with zipfile.ZipFile(pathlib.Path(words[words.index("--wheel-dir") + 1], "llama.whl"), "w") as wheel:
        wheel.writestr("llama_cpp/lib/" + ("libllama.so" if is_stale else "libggml-rpc.so"), "")
"""


@pytest.fixture
def pip_calls(tmp_path, monkeypatch, machine):
    (tmp_path / "pip.py").write_text(PIP)
    monkeypatch.setattr(install, "_PIP", pip := [sys.executable, str(tmp_path / "pip.py")])
    monkeypatch.setattr(install, "_INSTALL", [*pip, "install"])
    monkeypatch.setattr(install, "_LOGS", tmp_path)
    monkeypatch.setattr(install, "_is_installed", lambda: False)
    monkeypatch.setenv("PYTHONPATH", SOURCES)
    monkeypatch.setattr(install, "_has_library", lambda name: name == "ggml-rpc")
    monkeypatch.delenv("CMAKE_ARGS", raising=False)
    return lambda start: [
        one for one in (tmp_path / "calls").read_text().splitlines() if one.startswith(start)
    ]


@pytest.fixture
def repos(hub, tmp_path, monkeypatch, draft_gguf):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    hub.add("o/st", {path.name: path for path in tiny.write_folder(tmp_path / "st").iterdir()})
    hub.add("o/d", {"d-Q8_0.gguf": draft_gguf})
    return lambda: [name for name in hub.downloads() if not name.endswith(".json")]


def prefetch(*arguments):
    command = [sys.executable, "-c", PREFETCH, "download", *arguments]
    return subprocess.run(command, env=os.environ | {"PYTHONPATH": SOURCES}, capture_output=True, text=True)


def test_the_models_arrive_without_llama_cpp_and_the_run_downloads_nothing_more(hub, repos):
    done = prefetch("Hi", "-m", "o/st:Q8_0", "-md", "o/d", "--temp", "0")
    assert (done.returncode, repos()) == (0, ["d-Q8_0.gguf", "model.safetensors"]), done.stderr
    assert "Downloading st [100%]" in done.stdout
    hub.requests.clear()
    assert json_of("pull", "-m", "o/st:Q8_0", "-md", "o/d")["draft"]
    assert hub.requests == []


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        (["--help"], []),
        (["--temp", "warm"], []),
        (["--offline"], []),
        (["--continue"], []),
        (["-md", "o/absent"], []),
        (["-md", "auto"], ["model.safetensors"]),
        (["-md", "o/d", "--strategy", "off"], ["model.safetensors"]),
    ],
)
def test_nothing_is_downloaded_that_the_run_would_not_use(repos, more, expected):
    prefetch("Hi", "-m", "o/st", *more)
    assert repos() == expected


def test_the_download_does_not_wait_for_the_build(pip_calls, repos, monkeypatch):
    monkeypatch.setenv("AWAITED", "*-model.safetensors")  # This build ends only once that has arrived.
    monkeypatch.setattr(install, "_KERNELS", "")
    install.main("run", "Hi", "-m", "o/st")
    assert (repos(), len(pip_calls("wheel"))) == (["model.safetensors"], 1)
    assert pip_calls("install")[-1].endswith("llama.whl")
    assert [row["spec"] for row in json_of("models", "list")] == ["o/st:Q4_K_M"]


def test_a_cached_build_without_rpc_is_built_again(pip_calls, monkeypatch):
    monkeypatch.setenv("STALE", "yes")
    install.main()
    assert ["--no-cache-dir" in call for call in pip_calls("wheel")] == [False, True]


def test_a_build_with_cmake_args_never_comes_from_the_cache(pip_calls, monkeypatch):
    monkeypatch.setenv("CMAKE_ARGS", "-DGGML_CUDA=on")
    install.main()
    assert ["--no-cache-dir" in call for call in pip_calls("wheel")] == [True]


def test_cmake_args_are_kept_and_a_change_builds_again(pip_calls, monkeypatch):
    monkeypatch.setattr(install, "_is_installed", lambda: True)
    monkeypatch.setenv("CMAKE_ARGS", "-DGGML_CUDA=on")
    install.main()
    install.main()
    monkeypatch.delenv("CMAKE_ARGS")
    install.main()
    install.main("rebuild")
    monkeypatch.setenv("CMAKE_ARGS", "")
    install.main()
    assert pip_calls("built with") == ["built with -DGGML_CUDA=on"] * 2 + ["built with "]


@pytest.mark.parametrize(
    ("given", "installs"), [(None, False), ("-DA=1", False), ("-DA=2", True), ("", True)]
)
def test_the_script_notices_other_cmake_args(tmp_path, monkeypatch, given, installs):
    for folder in ("scripts", ".venv/bin"):
        (tmp_path / folder).mkdir(parents=True)
    shutil.copy(Path(__file__).parents[2] / "scripts/setup", tmp_path / "scripts")
    for name in ("python", "draftline"):
        (tmp_path / ".venv/bin" / name).symlink_to(shutil.which("echo"))
    (tmp_path / "pyproject.toml").write_text("project")
    (tmp_path / ".venv/.draftline-ready").write_text(f"{tmp_path}\nproject")
    (tmp_path / ".venv/cmake-args.txt").write_text("-DA=1")
    monkeypatch.delenv("CMAKE_ARGS", raising=False)
    if given is not None:
        monkeypatch.setenv("CMAKE_ARGS", given)
    done = subprocess.run([tmp_path / "scripts/setup"], capture_output=True, text=True, check=True)
    assert ("building.install" in done.stderr) == installs


def test_a_build_that_is_there_is_kept(pip_calls, repos, monkeypatch):
    monkeypatch.setattr(install, "_is_installed", lambda: True)
    install.main("run", "Hi", "-m", "o/st")
    assert (pip_calls("wheel"), repos()) == ([], [])


def test_a_rebuild_does_not_drop_a_gpu(pip_calls, monkeypatch):
    monkeypatch.setattr(install, "_has_library", lambda name: name == "ggml-cuda")
    with pytest.raises(SystemExit, match="would lose its cuda backend: set CMAKE_ARGS"):
        install.main("rebuild")


@pytest.mark.parametrize(
    ("failing", "tried"),
    [
        ("", ["-DGGML_CUDA=on"]),
        ("CUDA", ["-DGGML_CUDA=on", "-DGGML_VULKAN=on"]),
        ("CUDA VULKAN", ["-DGGML_CUDA=on", "-DGGML_VULKAN=on", ""]),
    ],
)
def test_it_builds_for_the_gpu_and_falls_back_with_the_reason(
    pip_calls, machine, monkeypatch, capsys, tmp_path, failing, tried
):
    machine.has_nvidia()
    machine.has("nvcc")
    machine.has("glslc")
    monkeypatch.setenv("FAILING", failing)
    install.main()
    said = capsys.readouterr().err
    assert pip_calls("built with") == [f"built with {one}" for one in tried]
    assert all("--no-cache-dir" in call for call in pip_calls("wheel"))
    assert said.startswith("Found the NVIDIA GeForce RTX 4070. Building llama.cpp for CUDA")
    assert said.count("failed (Could NOT find the toolkit). Its whole log") == len(tried) - 1
    assert (tmp_path / "build-cuda.log").exists() == bool(failing)
    assert (tmp_path / "cmake-args.txt").read_text() == ""  # So the next build looks for a GPU again.


def test_a_backend_that_was_asked_for_does_not_fall_back(pip_calls, machine, monkeypatch):
    machine.has_nvidia()
    monkeypatch.setenv("FAILING", "VULKAN")
    monkeypatch.setenv("CMAKE_ARGS", "-DGGML_VULKAN=on")
    with pytest.raises(SystemExit, match="could not be built"):
        install.main()
    assert pip_calls("built with") == ["built with -DGGML_VULKAN=on"]


def test_a_rebuild_keeps_the_gpu_that_it_chose_itself(pip_calls, machine, monkeypatch):
    machine.has_nvidia()
    machine.has("nvcc")
    monkeypatch.setattr(install, "_has_library", lambda name: name == "ggml-cuda")
    install.main("rebuild")
    assert pip_calls("built with") == ["built with -DGGML_CUDA=on"]


def test_a_failed_build_shows_its_log(pip_calls, monkeypatch, capsys):
    monkeypatch.setenv("BROKEN", "yes")
    with pytest.raises(SystemExit, match=r"could not be built .*build\.log.*compiler"):
        install.main()
    assert "c++: not found" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("  [11/44] c++ -c a.cpp", "Building 25%"),
        ("  -- A long step: a\n  [3/13] c++ -c b.cpp", "Building 15%"),
        ("  -- A long step: a\n  [3/13] c++ -c /build/joined/a.cpp", "Building 50%"),
        ("  [ 25%] Building CXX object a.o", "Building 25%"),
        ("Downloading m-1.7B [7%]", "Downloading m-1.7B 7%"),
        ("  Downloading numpy.whl (16 MB)", "Building"),
    ],
)
def test_progress_is_read_from_what_a_job_prints(tmp_path, line, shown):
    with Jobs(tmp_path) as jobs:
        assert jobs.wait(job := jobs.start("job", "Building", ["echo", line]))
    assert (job.task.describe(time.monotonic()), job.log.read_text()) == (shown, f"{line}\n")


def test_the_time_left_goes_by_the_pace_since_the_first_report():
    task = Task("Downloading")
    task.advance(0.5, now=100)  # It was resumed.
    assert task.describe(now=101) == "Downloading 50%"
    task.advance(0.6, now=160)
    assert task.describe(now=160) == "Downloading 60%, about 4 min left"
    assert task.describe(now=340) == "Downloading 60%, about 60 s left"


def test_on_a_terminal_the_tasks_are_redrawn_in_place_and_then_cleared(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "20")
    display, stream = Display(), pyte.Stream(screen := pyte.Screen(20, 5))
    stream.feed("Before\r\n")
    for labels in (["One", "Two, and much too long for its line"], ["Three"], []):
        display.show(map(Task, labels))
        stream.feed(capsys.readouterr().err.replace("\n", "\r\n"))
        shown = [line.strip() for line in screen.display if line.strip()]
        assert shown == ["Before", *(label[:19].strip() for label in labels)]


def test_an_interruption_ends_the_compilers_too(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with Jobs(tmp_path) as jobs:
        jobs.start("job", "Building", ["sh", "-c", f"sleep 200 >{pipe} & wait"])
        reader = os.open(pipe, os.O_RDONLY)
    # The pipe ends only when its writer, the job's own child, has gone.
    assert subprocess.run(["cat"], stdin=reader, timeout=60).returncode == 0
    os.close(reader)
