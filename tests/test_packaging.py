"""The wheel, and the manual."""

import re
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from lab.reference import page
from tests.rigs.process import json_of

ROOT = Path(__file__).parents[1]


def test_the_wheel_runs_outside_the_checkout_with_its_profiles_and_kernels(tmp_path, main_gguf, kernels):
    pip = [sys.executable, "-m", "pip", "-q", "--disable-pip-version-check"]
    subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    venv.create(home := tmp_path / "venv")
    subprocess.run([*pip, "--python", home / "bin/python", "install", "--no-deps", wheel], check=True)
    # The dependencies are borrowed, which does not bring the checkout along: `.pth` files there are not read.
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    installed = {"program": [home / "bin/draftline"], "cwd": tmp_path}
    profiles = json_of("profiles", "list", **installed)
    assert {Path(row["path"]) for row in profiles} == {
        packages / "draftline/profiles" / path.name for path in ROOT.glob("profiles/*")
    }
    asked = ("run", "+a", "-P", "commit-message", "-m", main_gguf, "-md", "auto", "-n", 9, "--kernels", "on")
    assert json_of(*asked, **installed)["tokens"] == json_of(*asked)["tokens"]
    assert not [*packages.glob("**/lab")]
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


@pytest.mark.parametrize("path", [ROOT / "README.md", *ROOT.glob("docs/*.md")], ids=lambda path: path.name)
def test_every_link_leads_somewhere(path):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)(?:#([^)]+))?\)", path.read_text()):
        text = (path.parent / file if file else path).read_text()
        anchors = [
            re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")
            for title in re.findall(r"(?m)^#+ (.*)", text)
        ]
        assert not anchor or anchor in anchors, f"{file}#{anchor}"
