"""Runs a request's heavy work on threads, so that it holds up nobody else.

Each model has threads of its own, apart from those that wait for the database. Only as many of
them work at once as there are cores, and long work passes its turn on by calling `give_way`.
"""

import asyncio
import functools
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from typing import TypeVar, TypeVarTuple

from enginesmith.system.resources import core_count

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

# About a millisecond of work, as JSON.
LARGE_BYTES = 128 * 1024
LARGE_VALUES = 16 * 1024

# How many of one model's threads work at once.
TURNS = min(core_count(), 16)
# The model whose threads do this request's work. None until its body has been read.
WORKING_FOR: ContextVar[str | None] = ContextVar("working_for", default=None)

_THREADS_PER_MODEL = 64
_MODELS_WITH_THREADS = 32


class _Turns:
    """A semaphore that serves threads in their order of arrival, which Python's does not."""

    def __init__(self) -> None:
        self._free = TURNS
        self._waiting: deque[threading.Event] = deque()
        self._lock = threading.Lock()

    def take(self) -> None:
        with self._lock:
            if self._free:
                self._free -= 1
                return
            self._waiting.append(turn := threading.Event())
        turn.wait()

    def give_back(self) -> None:
        with self._lock:
            if self._waiting:
                self._waiting.popleft().set()
            else:
                self._free += 1


@dataclass(slots=True)
class _Job:
    turns: _Turns
    is_cancelled: bool = False

    def run(self, work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        _JOB.set(self)
        try:
            self.wait_for_turn()
            return work(*arguments)
        finally:
            self.turns.give_back()

    def wait_for_turn(self) -> None:
        self.turns.take()
        if self.is_cancelled:
            raise asyncio.CancelledError


_JOB: ContextVar[_Job | None] = ContextVar("job", default=None)


async def off_loop(work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """Runs `work` on a thread. If this is cancelled, the work stops at its next `give_way`."""
    threads, turns = _threads_of(WORKING_FOR.get())
    job = _Job(turns)
    run = functools.partial(job.run, work, *arguments)
    try:
        return await asyncio.wrap_future(threads.submit(copy_context().run, run))
    finally:
        job.is_cancelled = True


async def off_loop_if(is_large: bool, work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """Runs small work in place, as the hop to a thread would cost more."""
    return await off_loop(work, *arguments) if is_large else work(*arguments)


def give_way() -> None:
    """Lets waiting work go first, and ends this work if its request was cancelled."""
    if job := _JOB.get():
        job.turns.give_back()
        job.wait_for_turn()


@functools.lru_cache(_MODELS_WITH_THREADS)
def _threads_of(model: str | None) -> tuple[ThreadPoolExecutor, _Turns]:
    # Threads start only when they are needed, and end once the cache has dropped their pool.
    return ThreadPoolExecutor(_THREADS_PER_MODEL, thread_name_prefix="requests"), _Turns()
