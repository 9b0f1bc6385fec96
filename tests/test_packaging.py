"""The wheel, and the manual."""

import json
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
from draftline.errors import CUT_SHORT
from lab.loopback_server import LoopbackServer
from lab.reference import page
from tests.rigs.process import draftline, json_of

ROOT = Path(__file__).parents[1]


def git_url(folder):
    """Of a repository with the files as they are now, committed or not."""
    for name in ("cli", "profiles"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    for words in ("init -q", "add .", "-c user.name=a -c user.email=a@example.invalid commit -qm a"):
        subprocess.run(["git", *words.split()], cwd=folder, check=True)
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_runs_outside_the_checkout_with_its_profiles_and_kernels(tmp_path, main_gguf, kernels, source):
    pip = [sys.executable, "-m", "pip", "-q", "--disable-pip-version-check"]
    venv.create(home := tmp_path / "venv")
    # The dependencies are borrowed, which does not bring the checkout along: `.pth` files there are not read.
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    alone = ["--no-deps", "--no-build-isolation"]
    if source == "wheel":
        subprocess.run([*pip, "wheel", *alone, "-w", tmp_path, ROOT], check=True)
    (package,) = tmp_path.glob("*-py3-none-any.whl") if source == "wheel" else [git_url(tmp_path / "repo")]
    subprocess.run(
        [*pip, "--python", home / "bin/python", "install", "--ignore-installed", *alone, package], check=True
    )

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
