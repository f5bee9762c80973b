"""Tells a lack of GPU memory that others cause, which may pass, from a model that is too large.

Many steps go on with less after a failure: a narrower profile, the CPU, no batching. So the
backends report each failure here as it happens, whoever catches it afterwards.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from enginesmith.backends.cuda import open_cuda
from enginesmith.backends.cuda.interface import Cuda
from enginesmith.backends.cuda.usage import ProcessMemory
from enginesmith.backends.interface import LEAST_FREE_BYTES, PROCESS_BYTES, Shortage
from enginesmith.backends.messages import without_noise
from enginesmith.system.settings import CudaBinding

# If others hold less of the GPU than this, waiting for them would gain too little.
_CROWDED_SHARE = 0.1
_REFUSED = re.compile(
    r"(?i)out.?of.?memory|insuff?icient memory|memory is insufficient|Scratch requested"
    r"|Requested amount of GPU memory|MemoryAllocation|ALLOC_FAILED|Failed to allocate"
    r"|CUDA error 2\b"
)
_SIZE = re.compile(
    r"(?:memory \(|size (?:of |was )?|Scratch requested: |Device request: )(\d+)(MB)?"
)


@dataclass
class _Compile:
    """The last refusal of a compile, which is the one to blame if the compile fails."""

    needed: int = 0
    shortage: Shortage | None = None
    has_skipped_kernels: bool = False


class ShortageWatch:
    """Does nothing until it is started."""

    def __init__(self) -> None:
        self._listener: Callable[[Shortage], None] | None = None
        self._gpu: tuple[Cuda, ProcessMemory] | None = None
        self._compile: _Compile | None = None

    def start(self, binding: CudaBinding, listener: Callable[[Shortage], None]) -> ProcessMemory:
        """Opens CUDA. On a full GPU, that calls `listener` and raises MemoryError."""
        self._listener = listener
        cuda = open_cuda(binding)
        self._gpu = cuda, ProcessMemory(cuda)
        return self._gpu[1]

    def report(self, failure: str, size: int = 0) -> None:
        """Calls the listener if `failure`, a library's own words, shows a shortage.

        `size` is the number of bytes that were asked for, where the words do not give it.
        """
        if self._listener is None:
            return
        memory = self._gpu and self._gpu[0].free_and_total()
        if not (_REFUSED.search(failure) or (memory and memory[0] < LEAST_FREE_BYTES)):
            return
        compile = self._compile or _Compile()
        # One refusal may take several messages, of which only one has its size.
        compile.needed = size or _size_in(failure) or compile.needed
        compile.shortage = None
        if not memory or self._is_due_to_others(compile.needed, *memory):
            compile.shortage = Shortage(without_noise(failure), memory[0] if memory else None)
            compile.has_skipped_kernels = True
            self._listener(replace(compile.shortage, skips_kernel=compile is self._compile))

    @contextmanager
    def compiling(self) -> Iterator[_Compile]:
        """Marks a compile.

        A compile skips the kernels that do not fit, so a shortage counts only if it raises.
        """
        self._compile = compile = _Compile()
        try:
            yield compile
        except Exception:
            if compile.shortage and self._listener:
                self._listener(compile.shortage)
            raise
        finally:
            self._compile = None

    def _is_due_to_others(self, needed: int, free: int, total: int) -> bool:
        assert self._gpu is not None
        own = self._gpu[1].measure() or PROCESS_BYTES
        return total - free - own > _CROWDED_SHARE * total and own + needed <= total


def _size_in(failure: str) -> int:
    found = _SIZE.search(failure)
    return int(found[1]) * (2**20 if found[2] else 1) if found else 0


SHORTAGES = ShortageWatch()
