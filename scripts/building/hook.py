"""Makes the wheel a platform wheel, if DRAFTLINE_COMPILED_KERNELS names a folder of compiled kernels."""

import os
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class KernelsHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if not (folder := os.environ.get("DRAFTLINE_COMPILED_KERNELS")):
            return
        if not any(Path(folder).glob("*.so")):
            self.app.abort(f"DRAFTLINE_COMPILED_KERNELS is {folder}, which holds no kernels: unset it.")
        build_data["force_include"][str(Path(folder).resolve())] = "draftline/backend/kernels/compiled"
        # The kernels are loaded with ctypes, so any Python will do.
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data.update(pure_python=False, tag=f"py3-none-{platform}")
