"""The cores and memory that this process may really use."""

import math
import os
import re
import resource
import subprocess
from collections.abc import Iterator
from pathlib import Path


def physical_cores(root: Path = Path("/")) -> list[list[int]]:
    """List the logical CPUs of each physical core that affinity allows, in NUMA node order."""
    cores: dict[tuple[str, object], list[int]] = {}
    for cpu in _allowed_cpus(root):
        folder = root / f"sys/devices/system/cpu/cpu{cpu}"
        node = min((path.name for path in folder.glob("node*")), default="")
        siblings = _read(folder / "topology/thread_siblings_list") or cpu
        cores.setdefault((node, siblings), []).append(cpu)
    return [cores[key] for key in sorted(cores, key=lambda key: (len(key[0]), key[0]))]


def usable_cores(root: Path = Path("/")) -> int:
    """Count the physical cores that affinity and the cgroup quota allow."""
    count = len(physical_cores(root))
    for group in _cgroups(root, "cpu"):
        both = _read(group / "cpu.max") or " ".join(
            _read(group / f"cpu.cfs_{name}_us") for name in ("quota", "period")
        )
        quota, _, period = both.partition(" ")
        if quota.isdigit() and period.isdigit():
            # Rounding up would get the whole pool throttled in every period.
            count = min(count, max(1, math.floor(int(quota) / int(period))))
    return count


def free_memory(root: Path = Path("/"), *, mapped: int = 0) -> int:
    """The bytes that can be taken without swapping or passing a cgroup's limit or a `ulimit`.

    `mapped` bytes of files are to stay in memory, which the system would count as free.
    """
    if available := _fields(root / "proc/meminfo").get("MemAvailable:"):
        free = available * 1024
    elif report := _output(root / "usr/bin/vm_stat"):  # macOS
        page_size = re.findall(r"page size of (\d+)", report)[0]
        pages = re.findall(r"^Pages (?:free|inactive|speculative): +(\d+)", report, re.MULTILINE)
        free = int(page_size) * sum(map(int, pages))
    else:
        free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    free = min([free, *_cgroup_room(root)]) - mapped
    return max(min([free, *_mapping_room(root)]), 0)


def _cgroup_room(root: Path) -> Iterator[int]:
    """Yield the bytes left under each memory limit of this process's cgroups."""
    for group in _cgroups(root, "memory"):
        used = _read(group / "memory.current") or _read(group / "memory.usage_in_bytes")
        stat = _fields(group / "memory.stat")
        limits = [_read(group / f"memory.{name}") for name in ("max", "high", "limit_in_bytes")]
        limits.append(str(stat.get("hierarchical_memory_limit")))  # of ancestors that are hidden
        files = sum(  # which can be dropped
            stat.get(f"total_{name}", stat.get(name, 0))
            for name in ("active_file", "inactive_file")
        )
        if used.isdigit():
            yield from (int(limit) - int(used) + files for limit in limits if limit.isdigit())


def _mapping_room(root: Path) -> Iterator[int]:
    """Yield the bytes left under each limit that counts memory before it is touched."""
    status = _fields(root / "proc/self/status")
    for kind, used in (resource.RLIMIT_AS, "VmSize:"), (resource.RLIMIT_DATA, "VmData:"):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield limit - status.get(used, 0) * 1024
    if _read(root / "proc/sys/vm/overcommit_memory") == "2":
        memory = _fields(root / "proc/meminfo")
        yield (memory["CommitLimit:"] - memory["Committed_AS:"]) * 1024


def _allowed_cpus(root: Path) -> list[int]:
    """List the CPUs that affinity allows. macOS has none, so there its performance cores count."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    count = _output(root / "usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu")
    return list(range(int(count) if count.isdigit() else os.cpu_count() or 1))


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and its ancestors, in cgroup v2 or v1."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / part for part in (group, *group.parents))


def _fields(path: Path) -> dict[str, int]:
    """Parse lines of a name and a number."""
    rows = (line.split() for line in _read(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _output(*command: Path | str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()
    except OSError:
        return ""
