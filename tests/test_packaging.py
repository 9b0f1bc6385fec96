"""The wheel, and the manual."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from contextlib import closing
from pathlib import Path

import pytest

from draftline import __version__
from draftline.backend.kernels import prebuilt
from draftline.backend.kernels.instruction_sets import prebuilt_for
from draftline.errors import CUT_SHORT
from draftline.storage import folders
from lab.loopback_server import LoopbackServer
from lab.reference import page
from tests.rigs.process import draftline, json_of

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "-q", "--disable-pip-version-check"]
ALONE = ["--no-deps", "--no-build-isolation"]


def git_url(folder):
    """Of a repository with the files as they are now, committed or not."""
    for name in ("cli", "profiles", "scripts"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    for words in ("init -q", "add .", "-c user.name=a -c user.email=a@example.invalid commit -qm a"):
        subprocess.run(["git", *words.split()], cwd=folder, check=True)
    return f"git+{folder.as_uri()}"


def installed_into(home, package):
    """Returns the new environment's site-packages."""
    venv.create(home)
    # The dependencies are borrowed, which does not bring the checkout along: `.pth` files there are not read.
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    subprocess.run(
        [*PIP, "--python", home / "bin/python", "install", "--ignore-installed", *ALONE, package], check=True
    )
    return packages


def test_a_platform_wheel_answers_on_its_own_kernels_with_no_compiler(tmp_path, main_gguf, kernels):
    (compiled := tmp_path / "compiled").mkdir()
    built = folders.cache("kernels") / f"{kernels.fingerprint}.so"
    shutil.copy(built, compiled / prebuilt.path_of(prebuilt_for("auto")).name)
    building = os.environ | {"DRAFTLINE_COMPILED_KERNELS": str(compiled)}
    subprocess.run([*PIP, "wheel", *ALONE, "-w", tmp_path, ROOT], env=building, check=True)
    (wheel,) = tmp_path.glob("draftline-*-py3-none-*.whl")
    assert not wheel.stem.endswith("-any")
    installed_into(home := tmp_path / "venv", wheel)

    bare = {"PATH": str(home / "bin"), "HOME": str(tmp_path), "DRAFTLINE_KEEP_ALIVE": "0"}
    asked = ("run", "Hi", "-m", main_gguf, "-n", 9, "--seed", 1, "--kernels", "on")
    reply = json_of(*asked, program=[home / "bin/draftline"], env=bare)
    assert (reply["kernels"], reply["repeatable"], reply["tokens"]) == (True, True, json_of(*asked)["tokens"])


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_runs_outside_the_checkout_with_its_profiles_and_kernels(tmp_path, main_gguf, kernels, source):
    if source == "wheel":
        subprocess.run([*PIP, "wheel", *ALONE, "-w", tmp_path, ROOT], check=True)
    (package,) = tmp_path.glob("*-py3-none-any.whl") if source == "wheel" else [git_url(tmp_path / "repo")]
    packages = installed_into(home := tmp_path / "venv", package)

    installed = {"program": [home / "bin/draftline"], "cwd": tmp_path}
    profiles = json_of("profiles", "list", **installed)
    assert {Path(row["path"]) for row in profiles} == {
        packages / "draftline/profiles" / path.name for path in ROOT.glob("profiles/*")
    }
    asked = ("run", "+a", "-P", "commit-message", "-m", main_gguf, "-md", "auto", "-n", 9, "--kernels", "on")
    there, here = draftline(*asked, **installed), draftline(*asked)
    assert (there.returncode, there.stdout) == (CUT_SHORT, here.stdout), there.stderr
    (tmp_path / "in.txt").write_text("Hi\n")
    tiny = ("-m", main_gguf, "-n", 9, "--seed", 1)
    assert json_of("batch", "in.txt", "-o", "out.jsonl", *tiny, **installed)["answered"] == 1
    with closing(LoopbackServer(*tiny, program=installed["program"])) as server:
        served = server.client.post(
            "/v1/messages", json={"messages": [{"role": "user", "content": "Hi"}]}
        ).json()
    assert served["content"][0]["text"] == json.loads((tmp_path / "out.jsonl").read_text())["text"]
    assert not [*packages.glob("**/lab")]
    assert (packages / f"draftline-{__version__}.dist-info/licenses/LICENSE").exists()
    sources = {
        path.relative_to(ROOT / "cli")
        for path in ROOT.glob("cli/**/*")
        if path.suffix in (".c", ".h", ".toml")
    }
    assert [path for path in sources if not (packages / path).exists()] == []


def test_the_reference_is_up_to_date():
    assert (ROOT / "docs/commands.md").read_text() == page(), (
        "run: scripts/bench reference > docs/commands.md"
    )


@pytest.mark.parametrize(
    "path", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda path: path.name
)
def test_every_link_leads_somewhere(path):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)(?:#([^)]+))?\)", path.read_text()):
        text = (path.parent / file if file else path).read_text()
        anchors = [
            re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")
            for title in re.findall(r"(?m)^#+ (.*)", text)
        ]
        assert not anchor or anchor in anchors, f"{file}#{anchor}"
