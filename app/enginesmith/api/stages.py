"""Where one request's time went, for its reply's Server-Timing."""

from itertools import compress, product
from time import monotonic

# read: receiving and parsing the request. load: waiting for its engine to load. prepare: making and
# checking its tensors. queue: waiting for a run, with the way to the runner and back. compute: the
# run. encode: making the task's answer, and the reply.
NAMES = ("read", "load", "prepare", "queue", "compute", "encode")
READ, LOAD, PREPARE, QUEUE, COMPUTE, ENCODE = range(len(NAMES))


def _template(applies: tuple[bool, ...]) -> bytes:
    return ", ".join(f"{name};dur=%.3f" for name in compress(NAMES, applies)).encode()


_TEMPLATES = {one: _template(one) for one in product((False, True), repeat=len(NAMES))}


class Stages:
    """Times a request's stages.

    A request is in exactly one stage at a time, so the stages add up to its whole time.
    """

    __slots__ = ("_current", "_since", "milliseconds", "started")

    def __init__(self) -> None:
        self.started = self._since = monotonic()
        self._current = READ
        # In the order of NAMES. A stage that the request has not been in has 0.
        self.milliseconds = [0.0] * len(NAMES)

    def enter(self, stage: int) -> None:
        now = monotonic()
        self.milliseconds[self._current] += (now - self._since) * 1000
        self._current, self._since = stage, now

    def end_runs(self, compute_seconds: float) -> float:
        """Goes from the queue to encoding, and returns the seconds since the start."""
        self.enter(ENCODE)
        spent = self.milliseconds
        # Runs that overlap can add up to more than the wait for them. Some wait there always is.
        spent[COMPUTE] = min(compute_seconds * 1000, spent[QUEUE] * 0.999)
        spent[QUEUE] -= spent[COMPUTE]
        return self._since - self.started

    def server_timing(self) -> bytes:
        self.enter(self._current)
        spent = self.milliseconds
        return _TEMPLATES[tuple(map(bool, spent))] % tuple(filter(None, spent))
