"""Keeps an event loop awake around a short run on the GPU.

A core that has gone idle takes as long to wake, and to refill its caches, as such a run takes.
"""

import asyncio
import os
from time import monotonic

from enginesmith.ipc.channel import Channel


class BusyPoll:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._until = 0.0
        self._polling = False
        # The runner of the last lone request, until it has been woken for the next one.
        self._runner: Channel | None = None

    def wake_runner(self) -> None:
        """Tells the last runner that a request is on its way, if it may have gone to sleep.

        It then wakes while the request is still being read.
        """
        if self._runner and not self._polling:
            self._runner.send([])
            self._runner = None

    def extend(self, expected_seconds: float, runner: Channel) -> None:
        """Polls from now on, unless the runner's answer would outlast the polling."""
        if expected_seconds >= self._seconds:
            return
        self._runner = runner
        self._until = monotonic() + self._seconds
        if not self._polling:
            self._polling = True
            asyncio.get_running_loop().call_soon(self._poll)

    def _poll(self) -> None:
        """Keeps a callback due, so that the loop looks at its sockets without sleeping."""
        self._polling = monotonic() < self._until
        if self._polling:
            os.sched_yield()
            asyncio.get_running_loop().call_soon(self._poll)
