"""Garbage in cycles stays until SIGUSR1, which collects and counts it."""

import gc
import signal
from collections import Counter


def count(*_):
    gc.set_debug(gc.DEBUG_SAVEALL)
    found = gc.collect()
    kinds = Counter(type(one).__name__ for one in gc.garbage).most_common(12)
    gc.set_debug(0)
    gc.garbage.clear()
    gc.collect()
    print(f"garbage: {found} {kinds}", flush=True)


gc.set_threshold(0)
signal.signal(signal.SIGUSR1, count)
