import os
import resource

import pytest

from whimbrel.core.host import free_memory, usable_cores
from whimbrel.distributed.placement import Placement
from whimbrel.distributed.ranks import Place

MEMINFO = {"proc/meminfo": "MemTotal: 9000 kB\nMemAvailable: 8000 kB\n"}


def machine(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 4),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "250000 100000"}, 2),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"}, 4),
        (
            {
                "proc/self/cgroup": "3:cpu,cpuacct:/gone",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            },
            1,
        ),
    ],
)
def test_cores_are_physical_and_within_the_quota(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    siblings = {topology.format(cpu): f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)}
    assert usable_cores(machine(tmp_path, siblings | files)) == expected


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8000 * 1024),
        (
            {
                "proc/self/cgroup": "0::/a/b",
                "sys/fs/cgroup/a/b/memory.max": "max",
                "sys/fs/cgroup/a/memory.max": "5000",
                "sys/fs/cgroup/a/memory.current": "3000",
                "sys/fs/cgroup/a/memory.stat": "anon 2000\ninactive_file 700\nactive_file 300",
            },
            3000,
        ),
        (
            {
                "proc/self/cgroup": "4:memory:/a",
                "sys/fs/cgroup/memory/a/memory.limit_in_bytes": "5000",
                "sys/fs/cgroup/memory/a/memory.usage_in_bytes": "1000",
            },
            4000,
        ),
        (
            {
                "proc/self/cgroup": "0::/",
                "sys/fs/cgroup/memory.max": "9000",
                "sys/fs/cgroup/memory.high": "5000",
                "sys/fs/cgroup/memory.current": "3000",
            },
            2000,
        ),
        (
            {
                "proc/self/cgroup": "4:memory:/hidden/a",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": "9223372036854771712",
                "sys/fs/cgroup/memory/memory.usage_in_bytes": "1000",
                "sys/fs/cgroup/memory/memory.stat": "hierarchical_memory_limit 7000",
            },
            6000,
        ),
        (
            {
                "proc/meminfo": "MemAvailable: 80 kB\nCommitLimit: 9 kB\nCommitted_AS: 7 kB",
                "proc/sys/vm/overcommit_memory": "2",
            },
            2048,
        ),
    ],
)
def test_memory_is_within_every_limit(tmp_path, files, expected):
    assert free_memory(machine(tmp_path, MEMINFO | files)) == expected


@pytest.mark.parametrize(("kind", "left"), [(resource.RLIMIT_AS, 3), (resource.RLIMIT_DATA, 8)])
def test_memory_is_within_a_ulimit(tmp_path, monkeypatch, kind, left):
    unlimited = resource.RLIM_INFINITY
    monkeypatch.setattr(resource, "getrlimit", lambda it: [10240 if it == kind else unlimited] * 2)
    status = {"proc/self/status": "VmSize:\t 7 kB\nVmData:\t 2 kB"}
    assert free_memory(machine(tmp_path, MEMINFO | status)) == left * 1024


VM_STAT = """\
Mach Virtual Memory Statistics: (page size of 16384 bytes)
Pages free:                               100.
Pages active:                            5000.
Pages inactive:                            20.
Pages speculative:                          3.
Pages wired down:                         700.
"""


def test_macos_has_no_affinity_and_programs_for_its_figures(tmp_path, monkeypatch):
    for name in ("sched_getaffinity", "sched_setaffinity"):
        monkeypatch.delattr(os, name, raising=False)
    assert usable_cores(tmp_path) == os.cpu_count()
    for name, output in {"usr/sbin/sysctl": "6", "usr/bin/vm_stat": VM_STAT}.items():
        (machine(tmp_path, {name: f"#!/bin/sh\necho '{output}'"}) / name).chmod(0o700)
    assert (usable_cores(tmp_path), free_memory(tmp_path)) == (6, 123 * 16384)
    with (placement := Placement(Place(0, 2), tmp_path)).held():
        assert placement.threads == 3
