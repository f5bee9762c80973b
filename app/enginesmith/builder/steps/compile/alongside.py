"""Runs the CPU's proofs while a compile takes its time."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

# A refusal by the parser comes sooner, and should not wait for proofs that it makes useless.
DELAY_SECONDS = 0.5
# Its thread never ends, as that would kill a reference that the thread has started.
_HELPER = ThreadPoolExecutor(1, "proofs")


@contextmanager
def alongside(work: Callable[[], object]) -> Iterator[None]:
    """Starts `work` on another thread if the block is slow, and then waits for it at the end.

    Its errors are dropped, so it must be work that a later step repeats if it has no result.
    """
    ended = threading.Event()
    future = _HELPER.submit(lambda: ended.wait(DELAY_SECONDS) or work())
    try:
        yield
    finally:
        ended.set()
        wait([future])
