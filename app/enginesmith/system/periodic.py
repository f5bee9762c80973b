"""Repeats a step for as long as its process lives."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

log = logging.getLogger(__name__)


async def every(seconds: float, step: Callable[[], Awaitable[None]]) -> None:
    """Runs `step` again after each pause. A failure is logged, as nobody awaits this."""
    while True:
        try:
            await step()
        except Exception:
            log.exception("A periodic step failed")
        await asyncio.sleep(seconds)
