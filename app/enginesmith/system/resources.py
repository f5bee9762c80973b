"""The memory and cores that this process may use: the host's, or its container's limits."""

import math
import os
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")


def memory_bytes(cgroup: Path = CGROUP) -> int:
    return min([psutil.virtual_memory().total, *_numbers(cgroup / "memory.max")])


def core_count(cgroup: Path = CGROUP) -> int:
    cores = len(os.sched_getaffinity(0))
    match _numbers(cgroup / "cpu.max"):
        case [quota, period]:
            return min(cores, math.ceil(quota / period))
    return cores


def _numbers(file: Path) -> list[int]:
    """A limit that is not set reads "max"."""
    return (
        [int(word) for word in file.read_text().split() if word != "max"] if file.exists() else []
    )
