"""Keeps an event loop awake around a short run on the GPU.

A core that has gone idle takes as long to wake, and to refill its caches, as such a run takes.
"""

import asyncio
import os
from time import monotonic


class BusyPoll:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._until = 0.0
        self._polling = False

    def extend(self, expected_seconds: float) -> None:
        """Poll from now on, unless what is awaited would outlast the polling."""
        if expected_seconds >= self._seconds:
            return
        self._until = monotonic() + self._seconds
        if not self._polling:
            self._polling = True
            asyncio.get_running_loop().call_soon(self._poll)

    def _poll(self) -> None:
        """While a callback is due, the loop looks at its sockets without sleeping."""
        self._polling = monotonic() < self._until
        if self._polling:
            os.sched_yield()
            asyncio.get_running_loop().call_soon(self._poll)
