"""Shortens the start of a process."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quick_imports() -> Iterator[None]:
    """Pauses the garbage collector, and keeps all that exists by the end out of later collections.

    Imports make little garbage, and collections would be a sixth of their time.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
