"""Where one request's time went, for its reply's Server-Timing, the log and its trace."""

from itertools import compress, product
from time import monotonic

# read: receiving and parsing the request. load: waiting for its engine to load. prepare: making and
# checking its tensors. queue: waiting for a run, with the way to the runner and back. compute: the
# run. encode: making the task's answer, and the reply.
NAMES = ("read", "load", "prepare", "queue", "compute", "encode")
READ, LOAD, PREPARE, QUEUE, COMPUTE, ENCODE = range(len(NAMES))

# A stream may go on making calls for hours.
_MOST_CALLS = 256


def _template(applies: tuple[bool, ...]) -> bytes:
    return ", ".join(f"{name};dur=%.3f" for name in compress(NAMES, applies)).encode()


_TEMPLATES = {one: _template(one) for one in product((False, True), repeat=len(NAMES))}


class Stages:
    """Times a request's stages.

    A request is in exactly one stage at a time, so the stages add up to its whole time.
    """

    # The model and the version that the request names, unchecked.
    named: tuple[object, object] = ("", "")
    # The model and the version in whose usage the request has been counted.
    served: tuple[str, int] | None = None
    # The code of the error that it got from that model.
    code: str | None = None
    # The stages of the first calls that a pipeline made for it.
    calls: "list[Stages] | None" = None

    def __init__(self) -> None:
        self.started = self._since = monotonic()
        self._current = READ
        # In the order of NAMES. A stage that the request has not been in has 0.
        self.milliseconds = [0.0] * len(NAMES)

    @property
    def seconds(self) -> float:
        """Gives the time until a stage last ended."""
        return self._since - self.started

    def of_call(self) -> "Stages":
        """Starts the stages of a call that this request makes to another model."""
        call, self.calls = Stages(), self.calls or []
        if len(self.calls) < _MOST_CALLS:
            self.calls.append(call)
        return call

    def enter(self, stage: int) -> None:
        now = monotonic()
        self.milliseconds[self._current] += (now - self._since) * 1000
        self._current, self._since = stage, now

    def end_runs(self, compute_seconds: float) -> float:
        """Goes from the queue to encoding, and returns the seconds since the start."""
        now, spent = monotonic(), self.milliseconds
        waited = spent[QUEUE] + (now - self._since) * 1000
        self._current, self._since = ENCODE, now
        # Runs that overlap can add up to more than the wait for them. A sliver stays in queue.
        spent[COMPUTE] = computed = min(compute_seconds * 1000, waited * 0.999)
        spent[QUEUE] = waited - computed
        return now - self.started

    def stop(self) -> None:
        """Adds the time so far to the current stage."""
        self.enter(self._current)

    def by_name(self) -> dict[str, float]:
        """Gives the milliseconds of each stage that the request has been in."""
        return {name: spent for name, spent in zip(NAMES, self.milliseconds, strict=True) if spent}

    def server_timing(self) -> bytes:
        """Adds the time so far to the current stage, and writes the header's value."""
        self.enter(self._current)
        spent = self.milliseconds
        return _TEMPLATES[tuple(map(bool, spent))] % tuple(filter(None, spent))
