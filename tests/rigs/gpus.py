"""Stand-ins for what a machine with a GPU has: its driver's program or device files, and a toolkit."""

import os
import shutil
from functools import partial

from draftline.placement import gpus


class Machine:
    """At first it has no GPU and no toolkit, whatever this machine has."""

    def __init__(self, folder, monkeypatch):
        self.root, self._programs, best = folder / "machine", folder / "programs", gpus.best
        self._programs.mkdir()
        self.has("nvidia-smi", "exit 9")
        for backend in gpus.BACKENDS:
            monkeypatch.delenv(backend.hidden_by[0], raising=False)
        monkeypatch.setenv("PATH", f"{self._programs}:{os.environ['PATH']}")
        monkeypatch.setattr(gpus.sys, "platform", "linux")
        monkeypatch.setattr(gpus, "best", partial(best, self.root))
        has_compiler = property(lambda one: bool(shutil.which(one.compiler, path=self._programs)))
        monkeypatch.setattr(gpus.Backend, "has_compiler", has_compiler)

    def has(self, program, script=""):
        (path := self._programs / program).write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)

    def has_nvidia(self):
        self.has("nvidia-smi", "echo NVIDIA GeForce RTX 4070")

    def has_card(self, vendor, address, gigabytes=0, computes=False):
        device, name = self.root / "sys/devices" / address, f"renderD{len([*self.root.glob('dev/dri/*')])}"
        for folder in (device, self.root / "dev/dri", self.root / "sys/class/drm" / name):
            folder.mkdir(parents=True, exist_ok=True)
        (device / "vendor").write_text(f"{vendor}\n")
        (device / "mem_info_vram_total").write_text(f"{int(gigabytes * 2**30)}\n")
        (self.root / "sys/class/drm" / name / "device").symlink_to(device)
        for node in (f"dri/{name}", *["kfd"] * computes):
            (self.root / "dev" / node).touch()
