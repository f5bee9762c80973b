"""The memory and cores that this process may use: the host's, or its container's limits."""

import math
import os
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")


def memory_bytes(cgroup: Path = CGROUP) -> int:
    limits = _numbers(cgroup, "memory.max", "memory/memory.limit_in_bytes")
    return min([psutil.virtual_memory().total, *limits])


def core_count(cgroup: Path = CGROUP, shared_by: int = 1) -> int:
    """Only a quota is shared out, as the whole container stalls once that is used up."""
    cores = len(os.sched_getaffinity(0))
    match _numbers(cgroup, "cpu.max", "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"):
        case [quota, period]:
            return min(cores, math.ceil(quota / period / shared_by))
    return cores


def compute_threads(shared_by: int = 1) -> int:
    """One for each physical core, as ONNX Runtime has it, but within the container's limits."""
    cores = core_count(shared_by=shared_by)
    return min(cores, psutil.cpu_count(logical=False) or cores)


def _numbers(cgroup: Path, *names: str) -> list[int]:
    """From the files of cgroup v2 or v1. A limit that is not set reads "max" or -1."""
    files = [cgroup / name for name in names if (cgroup / name).exists()]
    return [int(word) for file in files for word in file.read_text().split() if word.isdigit()]
