"""What each engine of a runner is doing, in memory that its supervisor can read after a crash."""

import mmap
import os

# The most engines in one runner.
SLOTS = 32
# An entry is one of these, or the id of the only request that runs.
IDLE = 0
SEVERAL = -1
# No request runs, but JPEGs are being decoded for it.
DECODING = -2

# After the entries comes the number of each engine's JPEGs that are being decoded.
_BYTES = 2 * 8 * SLOTS


def open_journal(descriptor: int) -> "memoryview[int]":
    os.ftruncate(descriptor, _BYTES)
    return memoryview(mmap.mmap(descriptor, _BYTES)).cast("q")


def read_entry(journal: "memoryview[int]", slot: int) -> int:
    if journal[SLOTS + slot]:
        return DECODING if journal[slot] == IDLE else SEVERAL
    return journal[slot]
