"""The memory that is available on a Mac, from a stand-in for its `vm_stat`."""

import sys

import pytest

from draftline.placement import memory

REPORT = """Mach Virtual Memory Statistics: (page size of 16384 bytes)
Pages free:                                1000.
Pages active:                            300000.
Pages purgeable:                            200.
Pages purged:                             77777.
File-backed pages:                           30.
"""


@pytest.mark.parametrize(
    ("script", "pages"), [(f"echo '{REPORT}'", 1230), ("echo other", None), ("exit 1", None)]
)
def test_only_pages_that_are_free_or_can_be_dropped_count(tmp_path, monkeypatch, script, pages):
    (program := tmp_path / "vm_stat").write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "platform", "darwin")
    assert memory.available(tmp_path) == (pages * 16384 if pages else memory.total(tmp_path))
