"""Reads what the project needs from pyproject.toml. Run as a program, it prints llama-cpp-python's pin."""

import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

_PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]

LLAMA: str = next(one for one in _PROJECT["dependencies"] if one.startswith("llama-cpp-python=="))


def other_requirements(*, dev: bool) -> list[str]:
    """Returns all but llama-cpp-python."""
    extra = _PROJECT["optional-dependencies"]["dev"] if dev else []
    return [one for one in (*_PROJECT["dependencies"], *extra) if one != LLAMA]


if __name__ == "__main__":
    print(LLAMA)
