"""Check that there is disk space for what is about to be downloaded or converted."""

import os
import shutil
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from draftline.errors import RunError
from draftline.text.sizes import size


class Need(NamedTuple):
    folder: Path
    size: int
    variable: str
    """The environment variable that moves the folder elsewhere."""


def check_room(needs: Iterable[Need]) -> int:
    """Raises if any disk is too full for its needs. Returns their total in bytes."""
    by_disk: Counter[int] = Counter()
    for folder, count, variable in needs:
        existing = next(filter(os.path.exists, (folder.absolute(), *folder.absolute().parents)))
        by_disk[disk := existing.stat().st_dev] += count
        # Some network folders report no size at all.
        if count and (usage := shutil.disk_usage(existing)).total and by_disk[disk] > usage.free:
            raise RunError(
                f"The models need at least {size(by_disk[disk])} on the disk of {folder}, which has "
                f"{size(usage.free)} free: make room, or set {variable} to a folder on another disk."
            )
    return by_disk.total()
