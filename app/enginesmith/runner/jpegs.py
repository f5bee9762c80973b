"""Decodes the JPEGs of all of a runner's engines on its GPU, in batches, off its loop."""

import logging
import os
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from enginesmith.backends.cuda import open_cuda
from enginesmith.core.resizing import MOST_PIXELS
from enginesmith.core.tensors import Array
from enginesmith.ipc.runner_messages import Failure, Jpeg, Reply
from enginesmith.runner.sequences import Answer
from enginesmith.runner.stacking import pack
from enginesmith.runner.threads import WorkThread
from enginesmith.system.settings import CudaBinding

if TYPE_CHECKING:
    from enginesmith.backends.cuda.jpeg import JpegDecoder

log = logging.getLogger(__name__)

# One prepares its batch while the GPU works for the other.
_THREADS = 2
_LARGEST_BATCH = 64


class _Job(NamedTuple):
    jpeg: Jpeg
    slot: int
    answer: Answer


class Jpegs:
    """What it refuses, the API process decodes."""

    def __init__(
        self,
        binding: CudaBinding,
        shared: Array,
        counts: "memoryview[int]",
        wake: Callable[[], None],
    ) -> None:
        """`counts` is the journal's part for JPEGs, by slot."""
        self._binding, self._shared, self._counts, self._wake = binding, shared, counts, wake
        self._threads: list[WorkThread] = []
        self._decoders: dict[WorkThread, JpegDecoder] = {}
        self._queue: deque[_Job] = deque()

    def open(self) -> None:
        while len(self._threads) < _THREADS:
            self._threads.append(thread := WorkThread("jpegs", self._wake))
            thread.start(self._new_decoder, partial(self._keep, thread))

    def add(self, jpeg: Jpeg, slot: int, answer: Answer) -> None:
        if self._decoders:
            self._queue.append(_Job(jpeg, slot, answer))
        else:
            answer(Failure(jpeg.id, "jpeg"))

    def advance(self) -> None:
        for thread in self._threads:
            if thread.is_free() and thread in self._decoders and (jobs := self._take()):
                files, resizes = [self._file(j.jpeg) for j in jobs], [j.jpeg.resize for j in jobs]
                work = partial(self._decoders[thread].decode, files, resizes)
                thread.start(work, partial(self._answer, jobs))

    def busy_seconds(self, now: float) -> float:
        return max((now - (thread.since or now) for thread in self._decoders), default=0)

    def _new_decoder(self) -> "JpegDecoder":
        os.environ.setdefault("PYNVIMGCODEC_VERBOSITY", "0")  # Or it logs each refused file.
        from enginesmith.backends.cuda.jpeg import JpegDecoder  # It needs an extra.

        return JpegDecoder(open_cuda(self._binding))

    def _keep(self, thread: WorkThread, get_decoder: Callable[[], "JpegDecoder"]) -> None:
        try:
            self._decoders[thread] = get_decoder()
        except Exception as error:
            log.warning("The CPU decodes JPEGs. Is the extra 'jpeg' installed? %r", error)

    def _take(self) -> list[_Job]:
        jobs: list[_Job] = []
        room, now = MOST_PIXELS, time.monotonic()
        while self._queue and len(jobs) < _LARGEST_BATCH:
            if (room := room - self._queue[0].jpeg.resize.pixels) < 0:
                break
            jpeg, slot, answer = job = self._queue.popleft()
            if jpeg.deadline > now:
                jobs.append(job)
                self._counts[slot] += 1
            else:
                answer(Failure(jpeg.id, "deadline"))
                room += jpeg.resize.pixels
        return jobs

    def _file(self, jpeg: Jpeg) -> bytes:
        """A copy, as its sender may end meanwhile, and leave that memory to another."""
        if isinstance(jpeg.file, bytes):
            return jpeg.file
        return self._shared[jpeg.file : jpeg.file + jpeg.size].tobytes()

    def _answer(self, jobs: list[_Job], get_results: Callable[[], list[Array | None]]) -> None:
        try:
            results = get_results()
        except (RuntimeError, ValueError, MemoryError) as error:
            log.warning("The CPU decodes %d JPEGs, as nvImageCodec failed: %r", len(jobs), error)
            results = [None] * len(jobs)
        for (jpeg, slot, answer), pixels in zip(jobs, results, strict=True):
            self._counts[slot] -= 1
            if pixels is None:
                answer(Failure(jpeg.id, "jpeg"))
            else:
                data = pack([pixels], jpeg.room, self._shared)
                answer(Reply(jpeg.id, [pixels.shape], data, "", len(jobs), 0, 0, leads=False))
