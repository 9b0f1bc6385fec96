import os

import pytest

from draftline.backend.threads import default_threads, most_threads

pytestmark = pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="reads Linux's files")


@pytest.mark.parametrize(
    ("mask", "files", "threads"),
    [
        (range(64), {}, 32),
        ([0, 1, 33], {}, 2),
        (range(64), {"cpu.max": "250000 100000"}, 2),
        (range(64), {"cpu.max": "max 100000", "a/cpu.max": "300000 100000", "a/b/cpu.max": "max 100000"}, 3),
        (range(64), {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        (range(64), {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 32),
    ],
)
def test_physical_cores_within_the_mask_and_the_quota(tmp_path, monkeypatch, mask, files, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(mask))
    tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": "0::/a/b\n"}
    for cpu in range(64):
        tree[f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"] = f"{cpu % 32},{cpu % 32 + 32}"
    for name, text in tree.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert default_threads(tmp_path) == threads


@pytest.mark.parametrize(
    ("mask", "threads", "most"), [(range(20), 6, 14), (range(12, 20), 8, 8), ([0, 1, 19], 1, 2)]
)
def test_intels_efficiency_cores_are_left_out_unless_there_are_no_others(
    tmp_path, monkeypatch, mask, threads, most
):
    """Six cores with two threads each, and eight small ones."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(mask))
    for cpu in range(20):
        (folder := tmp_path / f"sys/devices/system/cpu/cpu{cpu}/topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(f"{cpu & ~1}-{cpu | 1}" if cpu < 12 else f"{cpu}")
    (tmp_path / "sys/devices/cpu_atom").mkdir()
    (tmp_path / "sys/devices/cpu_atom/cpus").write_text("12-18,19\n")
    assert (default_threads(tmp_path), most_threads(tmp_path)) == (threads, most)
