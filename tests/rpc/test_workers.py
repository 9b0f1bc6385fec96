"""`draftline worker`, and what happens when one is absent, dies or goes silent."""

import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing

import psutil
import pytest

from draftline import Engine, InputError, RunError
from draftline.backend import devices, library
from draftline.backend.rpc.protocol import PLAIN_TCP, REQUEST, Command, Wire
from lab.loopback_workers import LoopbackWorker, Proxy
from tests.rigs import architectures, tiny
from tests.rigs.clocks import flat_clock
from tests.rigs.process import DRAFTLINE, assert_refused, draftline, json_of
from tests.rigs.terminal import Terminal

ASKED = {"temperature": 0, "max_tokens": 20}


@pytest.fixture
def proxy(worker):
    with closing(Proxy(worker.port)) as started:
        yield started


def fail_after(proxy, count, how):
    def watch():
        if proxy.bytes_passed > count:
            proxy.is_silent = True
            if how == "dies":
                proxy.close()

    proxy.watch = watch


def bytes_of_a_run(proxy, *arguments):
    assert draftline(*arguments).returncode == 0
    count, proxy.bytes_passed = proxy.bytes_passed, 0
    return count


def servers_of(worker):
    return [child.pid for child in psutil.Process(worker.process.pid).children()]


def assert_lost(done, address):
    *notes, last = done.stderr.splitlines()
    assert (done.returncode, last.startswith(f"Error: The worker {address} ")) == (1, True), done.stderr
    assert not [line for line in notes if not line.startswith(("Note: ", "Answering"))]


def test_it_listens_on_loopback_warns_and_ends_with_its_servers():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([DRAFTLINE, "worker", "--port", "0"], **pipes) as process:
        line = process.stdout.readline()
        port = line.split(",")[0].rpartition(":")[2]
        assert_refused(draftline("worker", "--port", port), f"127.0.0.1:{port}", "in use", "--port")
        process.send_signal(signal.SIGINT)
        said = process.stderr.read()  # The servers have this pipe too.
    assert (process.returncode, line.startswith("Listening on 127.0.0.1:"), "no security" in said) == (
        130,
        True,
        True,
    )


@pytest.mark.parametrize(
    "option", [("--memory", 0), ("--memory", "nan"), ("--port", 70000), ("-t", 0), ("-P", "x")]
)
def test_bad_options(option):
    assert_refused(draftline("worker", *option))


def test_a_server_that_cannot_start_gives_the_worker_its_error(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "CC"}
    environment |= {"PATH": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    done = draftline("worker", "--port", 0, "--kernels", "on", env=environment)
    assert_refused(done, "--kernels on cannot be met", "no C compiler")


def test_an_absent_worker(main_gguf):
    with socket.socket() as never_listens:
        never_listens.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{never_listens.getsockname()[1]}"
        assert_refused(
            draftline("run", "Hi", "-m", main_gguf, "--rpc", address), address, "draftline worker", status=1
        )
        checked = draftline("check", "-m", main_gguf, "--rpc", address)
    assert (checked.returncode, address in checked.stdout) == (1, True)


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (b"HTTP/1.1 400 Bad Request\r\n\r\n", "does not speak"),
        ((28).to_bytes(8, "little") + bytes([3, 0, 0, 0]) + PLAIN_TCP, "another version"),
        (b"", "has not answered for 1 seconds"),
    ],
)
def test_something_else_at_that_address(main_gguf, answer, words):
    def serve():
        with listener.accept()[0] as connection:
            connection.sendall(answer)
            while connection.recv(4096):
                pass

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        with pytest.raises(RunError, match=words):
            Engine(model=main_gguf, rpc=f"127.0.0.1:{listener.getsockname()[1]}", rpc_timeout=1)


@pytest.mark.parametrize("how", ["dies", "goes silent"])
@pytest.mark.parametrize("layers", [2, 3])
def test_a_worker_that_is_lost_at_any_moment_gives_an_error_and_never_a_wrong_token(
    kernels, main_gguf, worker, how, layers
):
    def answer(proxy, pieces):
        with Engine(
            model=main_gguf, rpc=proxy.address, gpu_layers=layers, rpc_timeout=1, strategy="off"
        ) as engine:
            pieces.extend(engine.stream("Hi", **ASKED))

    with closing(Proxy(worker.port)) as proxy:
        answer(proxy, whole := [])
        total = proxy.bytes_passed
    early = [0, 40, 90, 140, 200, 300, 1000] if how == "dies" else [100]
    for count in [*early, *range(total // 4, total - 10**4, total // (24 if how == "dies" else 3))]:
        with closing(Proxy(worker.port)) as proxy:
            fail_after(proxy, count, how)
            with pytest.raises(RunError, match=f"The worker {proxy.address} has"):
                answer(proxy, pieces := [])
        assert pieces == whole[: len(pieces)]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_worker_that_is_killed_or_frozen_ends_the_command(kernels, main_gguf, new_worker, number):
    worker = new_worker()
    command = [DRAFTLINE, "run", "Hi", "-m", main_gguf, "--rpc", worker.address, "--rpc-timeout", "1"]
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as child:
        child.stdout.read(1)
        worker.process.send_signal(number)
        said = child.communicate()[1].decode()
    assert_lost(subprocess.CompletedProcess(command, child.returncode, "", said), worker.address)


def test_a_slow_worker_is_waited_for_and_outlives_a_crash_of_llama_cpp(kernels, main_gguf, new_worker):
    worker = new_worker()
    with Engine(model=main_gguf, rpc=worker.address, rpc_timeout=1) as engine:
        expected, (server,) = engine.generate("Hi", **ASKED).tokens, servers_of(worker)
        os.kill(server, signal.SIGSTOP)
        threading.Timer(3, os.kill, (server, signal.SIGCONT)).start()
        assert engine.generate("Hi", **ASKED).tokens == expected
        os.kill(server, signal.SIGKILL)
        for _ in range(2):
            with pytest.raises(RunError, match="has closed the connection"):
                engine.generate("Hi", **ASKED)
    with Engine(model=main_gguf, rpc=worker.address) as engine:
        assert engine.generate("Hi", **ASKED).tokens == expected


def test_a_batch_keeps_its_results_and_goes_on_without_the_worker(kernels, main_gguf, proxy, tmp_path):
    (prompts := tmp_path / "p.txt").write_text("".join(f"Question {n}\n" for n in range(12)))
    batch = (
        "batch",
        prompts,
        "-m",
        main_gguf,
        "-n",
        20,
        "-np",
        2,
        "--strategy",
        "off",
        "-o",
        results := tmp_path / "r.jsonl",
    )
    fail_after(proxy, 0.7 * bytes_of_a_run(proxy, *batch, "--rpc", proxy.address), "dies")
    results.unlink()
    assert_lost(draftline(*batch, "--rpc", proxy.address), proxy.address)
    kept = [json.loads(line) for line in results.read_text().splitlines()]
    assert (0 < len(kept) < 12, [row for row in kept if "error" in row]) == (True, [])
    assert json_of(*batch) == {
        "rows": 12,
        "kept": len(kept),
        "answered": 12 - len(kept),
        "failed": 0,
        "cut": 12,
    }


def test_a_chat_ends_saved_and_can_go_on_without_the_worker(kernels, main_gguf, proxy, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    with Terminal("chat", "-m", main_gguf, "-n", 5, "--rpc", proxy.address) as terminal:
        terminal.enter("First\r")
        proxy.close()
        terminal.type("Second\r")
        assert terminal.exit_status() == 1
        assert f"The worker {proxy.address}" in terminal.text
    assert draftline("chat", "--continue", "--rpc", "none", stdin=b"Third\n").returncode == 0
    (saved,) = tmp_path.glob("draftline/chats/*")
    assert [one["content"] for one in json.loads(saved.read_text())["messages"][::2]] == ["First", "Third"]


def test_several_clients_share_a_worker_and_its_limit(kernels, main_gguf, new_worker):
    def free():
        return devices.lent_by("127.0.0.1", worker.port, 30)[0].free

    worker = new_worker("--memory", 1)
    with (
        Engine(model=main_gguf, rpc=worker.address) as first,
        Engine(model=main_gguf, rpc=worker.address) as second,
    ):
        assert first.generate("Hi", **ASKED).tokens == second.generate("Hi", **ASKED).tokens
        assert free() < 10**9 - 2 * main_gguf.stat().st_size
    deadline = time.monotonic() + 60
    while free() < 10**9:
        assert time.monotonic() < deadline


def test_a_request_that_would_open_another_port_is_refused(worker):
    with socket.create_connection(("127.0.0.1", worker.port)) as connection:
        wire = Wire(connection)
        wire.send(REQUEST.pack(Command.HELLO, len(PLAIN_TCP)) + PLAIN_TCP)
        wire.read(8 + 28)
        wire.send(
            REQUEST.pack(Command.CONNECT_WORKERS, 80)
        )  # Without its body, so that nothing could come of it.
        connection.settimeout(60)
        assert connection.recv(1) == b""


def test_a_forked_child_is_told_to_make_its_own_engine(kernels, main_gguf, worker):
    def in_child():
        with pytest.raises(RunError, match="forked"):
            engine.generate("Hi", **ASKED)
        engine.close()
        sys.exit(7)

    with Engine(model=main_gguf, rpc=worker.address) as engine:
        expected = engine.generate("Hi", **ASKED).tokens
        (child := multiprocessing.get_context("fork").Process(target=in_child)).start()
        child.join(60)
        assert (child.exitcode, engine.generate("Hi", **ASKED).tokens) == (7, expected)


def test_a_build_without_rpc_gives_the_fix(main_gguf, monkeypatch):
    function = library._function
    monkeypatch.setattr(library, "_function", lambda name: None if "rpc" in name else function(name))
    with pytest.raises(InputError, match=r"scripts/setup rebuild.*GGML_RPC=on"):
        Engine(model=main_gguf, rpc="127.0.0.1:1")


@pytest.fixture(scope="module")
def on_kernels(kernels):
    """The addresses of two workers that run our kernels."""
    options = "-t", 1, "--kernels", "on"
    with closing(LoopbackWorker(*options)) as first, closing(LoopbackWorker(*options)) as second:
        yield [first.address, second.address]


@pytest.mark.parametrize("name", ["llama", "qwen3moe", "gemma3", "lfm2"])
def test_a_cpu_worker_on_our_kernels_gives_the_same_bits_with_any_draft(tmp_path, on_kernels, name):
    path, draft = (architectures.write(tmp_path / f"{noise}.gguf", name, noise) for noise in (0, 0.1))
    # Raw, because this also runs under AddressSanitizer, which cannot start in the templates' sandbox.
    asked = {"seed": 1, "max_tokens": 60, "logprobs": 2, "raw": True}
    with Engine(model=path, draft=draft, rpc=on_kernels, tensor_split="1,2") as engine:
        flat_clock(engine)
        plain = engine.generate("A prompt.", **asked, strategy="off")
        for options in ({"draft_max": 4}, {"strategy": "auto", "draft_max": 30}):
            assert engine.generate("A prompt.", **asked, **options).logprobs == plain.logprobs
    with Engine(model=path) as here:
        assert here.generate("A prompt.", **asked).logprobs[0]["logprob"] == pytest.approx(
            plain.logprobs[0]["logprob"], abs=0.1
        )


def test_cached_weights_are_sent_once_and_a_cut_file_is_sent_again(
    kernels, tmp_path, monkeypatch, new_worker
):
    def answer():
        proxy.bytes_passed = 0
        with Engine(model=path, rpc=proxy.address, ctx_size=256) as engine:
            return engine.generate(
                "Hi", temperature=0, max_tokens=3, logprobs=0
            ).logprobs, proxy.bytes_passed > 10 * 2**20

    path = tiny.write_gguf(
        tmp_path / "m.gguf", kind="F32", vocabulary=tiny.tokens() + [f"w{n}" for n in range(11000)]
    )
    with monkeypatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path))
        worker = new_worker("--cache")
    with closing(Proxy(worker.port)) as proxy:
        scores, was_sent = answer()
        assert (was_sent, answer()) == (True, (scores, False))
        os.truncate(*(tmp_path / "draftline/worker").iterdir(), 4096)
        assert answer() == (scores, True)
