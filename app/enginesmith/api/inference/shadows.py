"""Keeps the copies that a shadow gets out of the way of real requests."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from typing import Any

from enginesmith.ipc.runner_messages import Reply

MOST_COPIES = 4
# A request waits for one run whenever it just misses a batch. More than two tells of a queue.
_RUNS_WAITED = 2
_SHORT_WAIT_SECONDS = 0.01
_PAUSE_SECONDS = 0.25


class Shadows:
    """Those of one API process. Any model's load holds them back, as all share the device."""

    def __init__(self) -> None:
        self._copies: set[asyncio.Task[None]] = set()
        self._paused_until = 0.0

    def note_answer(self, run: Reply) -> None:
        waited = run.queue_seconds
        if waited > _SHORT_WAIT_SECONDS and waited > _RUNS_WAITED * run.compute_seconds:
            self.note_overload()

    def note_overload(self) -> None:
        self._paused_until = time.monotonic() + _PAUSE_SECONDS

    def start(self, copy: Callable[[], Coroutine[Any, Any, None]]) -> bool:
        """False if it is dropped. It begins once the caller yields, and so after the reply."""
        if len(self._copies) >= MOST_COPIES or time.monotonic() < self._paused_until:
            return False
        task = asyncio.create_task(copy())
        self._copies.add(task)
        task.add_done_callback(self._copies.discard)
        return True
