"""When an engine that crashed or would not load is tried again. Pure functions."""

from dataclasses import dataclass

# A runner that lived this long has its earlier crashes forgiven.
STABLE_SECONDS = 60.0
CRASHES_WHILE_LOADING = 3

_MAX_RESTART_SECONDS = 30
_FIRST_RELOAD_SECONDS = 15
_MAX_RELOAD_SECONDS = 3600
_ROOM_SECONDS = 5


@dataclass(frozen=True)
class Backoff:
    count: int = 0
    # On the monotonic clock.
    retry_at: float = 0.0
    reason: str | None = None
    # Other builds serve in its place until it has loaded. Otherwise requests wait for it.
    unloadable: bool = False


def after_crash(earlier: Backoff, reason: str, now: float, served_for: float | None) -> Backoff:
    """`served_for` is None if it crashed while loading."""
    count = 1 if served_for and served_for > STABLE_SECONDS else earlier.count + 1
    if served_for is None and count >= CRASHES_WHILE_LOADING:
        return after_failed_load(earlier, reason, now)
    return Backoff(count, now + min(2 ** (count - 1) - 1, _MAX_RESTART_SECONDS), reason)


def after_failed_load(earlier: Backoff, reason: str, now: float) -> Backoff:
    delay = min(_FIRST_RELOAD_SECONDS * 2**earlier.count, _MAX_RELOAD_SECONDS)
    return Backoff(earlier.count + 1, now + delay, reason, unloadable=True)


def after_no_room(earlier: Backoff, reason: str, now: float) -> Backoff:
    return Backoff(earlier.count, now + _ROOM_SECONDS, reason, unloadable=True)
