"""Work on large bodies leaves the event loop. For small ones the hop would cost more."""

import asyncio
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

# About a millisecond of work, as JSON.
LARGE_BYTES = 128 * 1024
LARGE_VALUES = 16 * 1024


async def off_loop_if(is_large: bool, work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    return await asyncio.to_thread(work, *arguments) if is_large else work(*arguments)
