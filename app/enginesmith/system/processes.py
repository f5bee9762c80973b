"""Starting child processes, and the first steps inside one."""

import ctypes
import gc
import os
import resource
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, TypeVar

from enginesmith.core.targets import Gpu
from enginesmith.system.frames import frame, read_frame

T = TypeVar("T")

_PR_SET_PDEATHSIG = 1
_MFD_CLOEXEC = 1
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
# Requests leave no garbage, and a few dozen under way would pass the default of 700 all the time.
_YOUNG_OBJECTS = 20_000
_PARENT = "ENGINESMITH_PARENT_PID"
# Or importing NumPy starts a spinning thread for each core, which no child has work for.
_ONE_BLAS_THREAD = {"OPENBLAS_NUM_THREADS": "1"}
# For a child that allocates and frees large blocks. With small pages, faults take much time.
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
# What native code needs in order to find its libraries and GPUs. Keys and URLs stay behind.
_PLAIN_NAMES = ("PATH", "HOME", "LANG", "TMPDIR", "TZ", "LD_LIBRARY_PATH", "VIRTUAL_ENV")
_PLAIN_PREFIXES = ("PYTHON", "LC_", "CUDA_", "NVIDIA_VISIBLE", "NVIDIA_DRIVER", "OMP_", "OPENBLAS_")


def environment_without_secrets(gpu: Gpu | None = None) -> dict[str, str]:
    """For a child that touches uploads. It sees `gpu` as device 0, and no other."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if name in _PLAIN_NAMES or name.startswith(_PLAIN_PREFIXES)
    }
    return environment | {"CUDA_VISIBLE_DEVICES": gpu.uuid if gpu else ""}


def spawn(
    module: str,
    task: object,
    *,
    environment: Mapping[str, str] = os.environ,
    pass_fds: Sequence[int] = (),
    stdout: int | IO[bytes] | None = None,
    stderr: int | IO[bytes] | None = None,
) -> "subprocess.Popen[bytes]":
    """Run the `main` of `module`, which reads `task` with `begin_child`.

    The child leads a process group, and is killed when the calling *thread* ends.
    """
    # An unnamed file, as a pipe would block on a large task and arguments show up in `ps`.
    with open(memory_file("task"), "w+b") as stdin:
        stdin.write(frame(task))
        stdin.seek(0)
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "enginesmith.system.launch", module],
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            env={**environment, **_ONE_BLAS_THREAD, _PARENT: str(os.getpid())},
            pass_fds=pass_fds,
            process_group=0,
        )


def memory_file(name: str) -> int:
    """Through libc, as conda's Python is built without `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def begin_child(task_type: type[T]) -> T:
    """Tie this process's life to its parent's, and read its task."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != int(os.environ[_PARENT]):
        sys.exit(1)
    task: T = read_frame(sys.stdin.buffer.read(), task_type)
    return task


def keep_freed_memory() -> None:
    """Stop glibc from returning large buffers at once: faulting them in again costs more than
    copying a request does."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
    libc.mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)


def collect_rarely() -> None:
    """Tunes the garbage collector of a process that has loaded, and is about to serve requests."""
    gc.freeze()  # Or a full collection would pause requests for tens of milliseconds.
    gc.set_threshold(_YOUNG_OBJECTS)


def become_expendable() -> None:
    """Makes a process that runs an upload the first to be killed, and lets it dump no core."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError):  # If the host runs out of memory, the kernel should end this first.
        Path("/proc/self/oom_score_adj").write_text("1000")


def describe_exit(code: int) -> str:
    return f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
