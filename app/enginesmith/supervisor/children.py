"""Keeps one child of the supervisor running."""

import asyncio
import logging
import subprocess
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from enginesmith.supervisor.watchdog import Watchdog
from enginesmith.system.processes import describe_exit

log = logging.getLogger(__name__)

Process = subprocess.Popen[bytes]

_POLL_SECONDS = 0.1
# A child that lived this long is started again at once.
_STABLE_SECONDS = 10.0
_MAX_DELAY_SECONDS = 30.0


async def keep_running(
    name: str, start: Callable[[], Awaitable[tuple[Process, Watchdog]]], stopping: asyncio.Event
) -> None:
    """Restarts a child until `stopping` is set and it has obeyed SIGTERM. Cancelling kills it."""
    delay = 0.0
    while not stopping.is_set():
        started = time.monotonic()
        try:
            ending = await _attend(*await start(), stopping)
        except OSError as error:
            ending = f"could not start ({error})"
        if not stopping.is_set():
            log.warning("%s %s, and is started again", name, ending)
            was_stable = time.monotonic() - started > _STABLE_SECONDS
            delay = 0 if was_stable else min(2 * delay + 0.1, _MAX_DELAY_SECONDS)
            with suppress(TimeoutError):
                await asyncio.wait_for(stopping.wait(), delay)


async def _attend(child: Process, watchdog: Watchdog, stopping: asyncio.Event) -> str:
    was_told = has_hung = False
    try:
        while child.poll() is None:
            if has_hung := has_hung or watchdog.has_hung():
                child.kill()
            elif stopping.is_set() and not was_told:
                was_told = True
                child.terminate()
            await asyncio.sleep(_POLL_SECONDS)
    finally:
        child.kill()
    return "stopped answering, so it was killed" if has_hung else describe_exit(child.returncode)
