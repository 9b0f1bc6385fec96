"""A Mac, as far as Linux can stand in for one. See also tests/builds/."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from draftline.backend.kernels import build, instruction_sets
from draftline.backend.threads import default_threads
from draftline.storage import sockets
from tests.rigs import instruction_sets as builds
from tests.rigs import tiny
from tests.rigs.process import assert_refused, draftline

ROOT = Path(__file__).parents[1]
M3 = {
    "machdep.cpu.brand_string": "Apple M3 Pro",
    "hw.perflevel0.physicalcpu": 6,
    "hw.physicalcpu": 12,
    "hw.optional.arm.FEAT_DotProd": 1,
    "hw.optional.arm.FEAT_I8MM": 1,
}
M1 = M3 | {"hw.perflevel0.physicalcpu": 4, "hw.optional.arm.FEAT_I8MM": 0}
INTEL = {"machdep.cpu.brand_string": "Intel(R) Core(TM) i5", "hw.physicalcpu": 1}
INTEL |= {f"hw.optional.{name}": 1 for name in ("avx2_0", "fma", "f16c")}


@pytest.fixture
def sysctl(tmp_path, monkeypatch):
    def install(known):
        cases = "".join(f"{name}) echo '{name}: {value}';;" for name, value in known.items())
        (program := tmp_path / "sysctl").write_text(
            f"#!/bin/sh\nfor name; do case $name in {cases} esac; done"
        )
        program.chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    return install


@pytest.mark.parametrize(
    ("machine", "known", "sets", "threads"),
    [
        ("arm64", M3, ["neon", "neon-i8mm"], 6),
        ("arm64", M1, ["neon"], 4),
        ("x86_64", INTEL, ["avx2"], 1),
        ("x86_64", INTEL | {"hw.optional.avx2_0": 0}, [], 1),
    ],
)
def test_the_cpu_is_known_from_sysctl(sysctl, monkeypatch, tmp_path, machine, known, sets, threads):
    sysctl(known)
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr("platform.machine", lambda: machine)
    monkeypatch.setattr(instruction_sets, "cpu_facts", instruction_sets.cpu_facts.__wrapped__)
    assert (instruction_sets.available(), default_threads(tmp_path)) == (sets, threads)
    assert known["machdep.cpu.brand_string"] in instruction_sets.cpu()


@pytest.fixture
def on_a_mac(sysctl, kernels, tmp_path, monkeypatch):
    """Runs a command that sees no /proc or /sys, and none of the functions that only Linux has."""
    if sys.platform != "linux":
        pytest.skip("the other tests run on the real thing")
    sysctl(INTEL if "avx2" in instruction_sets.available() else M1 | INTEL)
    compiler = builds.compiler_with(
        [*instruction_sets.flags_for("auto"), *builds.QUICKLY, "-U__linux__"], tmp_path
    )
    (apples := tmp_path / "cc").write_text(
        "#!/bin/sh\n"
        'case "$*" in *-shared*) case "$*" in *"-undefined dynamic_lookup"*) ;; *) exit 1;; esac; esac\n'
        'for one; do shift; case $one in -undefined|dynamic_lookup) ;; *) set -- "$@" "$one";; esac; done\n'
        f'PATH={os.environ["PATH"].partition(":")[2]} exec {compiler} "$@"\n'
    )
    apples.chmod(0o755)
    paths = os.pathsep.join(str(ROOT / folder) for folder in ("tests/rigs/as_a_mac", "cli"))
    environment = os.environ | {"PYTHONPATH": paths, "CC": str(apples), "XDG_CACHE_HOME": str(tmp_path)}
    yield lambda *arguments, **options: draftline(*arguments, env=environment, **options)
    sockets.ask_all("stop")


def test_the_commands_need_nothing_of_linux(on_a_mac, main_gguf, draft_gguf, tmp_path):
    def json_of(*arguments):
        done = on_a_mac(*arguments, "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    pair, asked = ("-m", main_gguf, "-md", draft_gguf), ("--seed", 1, "-n", 20)
    plain = json_of("run", "Hi", *pair, *asked, "--strategy", "off")
    warm = json_of("run", "Hi", *pair, *asked, "--draft-max", 3, "--keep-alive", "1m")
    assert (warm["tokens"], warm["repeatable"], len(json_of("ps"))) == (plain["tokens"], True, 1)
    assert json_of("check", *pair)["verdict"] == "This will work here."
    report = json_of("bench", "--report", tmp_path / "r.md", *pair)
    assert (report["machine"]["cpu"], report["build"]["self_test"]) == ("Intel(R) Core(TM) i5", "passed")
    greedy = tiny.write_gguf(tmp_path / "greedy.gguf", template="{{ ('x' * 2 * 10**9) | length }}")
    assert_refused(on_a_mac("run", "Hi", "-m", greedy), "grows without end")


def test_memory_and_busy_cpus_are_measured_without_proc(on_a_mac):
    program = """
import json, time
from draftline.backend import free_cpus
from draftline.bench.systems import peak_memory_of
from draftline.placement import memory
before, held = memory.taken(), b"x" * 10**8
print(json.dumps([memory.available() / memory.total(), memory.taken() - before, free_cpus.sample().cpus]))
assert peak_memory_of("self") and peak_memory_of(1) is None
"""
    done = on_a_mac(program=[sys.executable, "-c", program])
    assert done.returncode == 0, done.stderr
    free, grown, cpus = json.loads(done.stdout)
    assert (0 < free <= 1, grown, cpus) == (True, pytest.approx(10**8, rel=0.1), os.cpu_count())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "name"), [("aarch64", "neon"), ("aarch64", "neon-i8mm"), ("x86_64", "avx2")]
)
def test_the_kernels_and_their_harness_compile_and_link_against_apples_headers(
    tmp_path, monkeypatch, target, name
):
    """Zig's compiler is clang, and comes with the headers and the list of symbols of macOS."""
    builds.need(shutil.which("zig"), "zig")
    # Zig spells a CPU's features in its own way.
    cpu = {"neon": "apple_m1", "neon-i8mm": "apple_m2", "avx2": "haswell"}[name]
    compiler = ["zig", "cc", "-target", f"{target}-macos.13.0", f"-mcpu={cpu}", *builds.WARNINGS]
    monkeypatch.setenv("CC", " ".join(compiler))
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        build.compile_to(library := tmp_path / "kernels.so", [])
    built = library.read_bytes()
    assert (built[:4], b"_dl_instruction_set" in built, name.encode() in built) == (
        b"\xcf\xfa\xed\xfe",
        True,
        True,
    )
    objects = [one for one in tmp_path.glob("*.o") if f"{one.stem}.c" not in builds.USERS_OF_GGML]
    harness = [*compiler, *build.FLAGS, f"-I{build.SOURCES}", builds.HARNESS / "main.c", *objects]
    subprocess.run([*harness, "-o", tmp_path / "harness"], check=True)


@pytest.mark.parametrize("script", ["bench", "run", "setup", "test", "wheels"])
def test_the_scripts_use_nothing_newer_than_bash_3_2_and_no_gnu_tool(script):
    newer = (
        r"mapfile|readarray|(declare|local) -[Agn]|\$\{\w+(,|\^|@)|&>>|\|&|;;?&|\[\[ -v|coproc|wait -n|\[-1\]"
    )
    gnu = r"readlink -f|realpath|nproc|sed -i|stat -c|sha256sum|timeout |grep -P|date -d"
    # Under `set -u`, that bash takes an empty "$@" for an unset variable.
    code = re.sub(r'(?m)#.*|\$\{1\+"\$@"\}|"\$@" >>', "", (ROOT / "scripts" / script).read_text())
    assert not re.findall(f'{newer}|{gnu}|"\\$@"', code)
