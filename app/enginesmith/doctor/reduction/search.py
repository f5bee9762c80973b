"""The searches, over nodes known only by their numbers. Each has an answer whenever it stops."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

# Up to this many, each node is tried on its own for whether the failure needs it.
_FEW = 32

Judge = Callable[[Sequence[int]], bool]


class OutOfTime(Exception):
    """A judge raises it to end the search."""


@dataclass
class Smallest:
    # They fail together.
    nodes: list[int]
    # The first node at fault is one of these. A search that was not cut short leaves one.
    suspects: range


def smallest_failing(count: int, fails: Judge, hint: int | None = None) -> Smallest:
    """Finds the fewest nodes that still fail.

    All `count` nodes, in execution order, fail together. `hint` is tried first.
    """
    found = Smallest(list(range(count)), range(count))
    with suppress(OutOfTime):
        if hint is not None and fails([hint]):
            return Smallest([hint], range(hint, hint + 1))
        _find_first(found, fails)
        _drop_the_rest(found, fails)
    return found


def _find_first(found: Smallest, fails: Judge) -> None:
    while len(found.suspects) > 1:
        start, clear, end = found.nodes[0], found.suspects.start, found.suspects.stop
        middle = (clear + end) // 2
        if fails(range(start, middle)):
            found.nodes, found.suspects = list(range(start, middle)), range(clear, middle)
            continue
        found.suspects = range(middle, end)
        # Without its first part, the graph compiles sooner in every later test.
        if fails(found.suspects):
            found.nodes = list(found.suspects)


def _drop_the_rest(found: Smallest, fails: Judge) -> None:
    """Drops runs of the nodes before the one at fault, from long runs to single nodes."""
    run = len(found.nodes) - 1
    while run and len(found.nodes) // run <= _FEW:
        *others, last = found.nodes
        for start in range(0, len(others), run):
            rest = [node for node in found.nodes if node not in others[start : start + run]]
            if fails(rest):
                found.nodes = rest
        run = 0 if run == 1 or found.nodes == [last] else (run + 1) // 2


def fewest_needed(count: int, suffices: Judge) -> list[int]:
    """Finds the fewest items that suffice. All `count` together do, and none does not."""
    needed = list(range(count))
    pending = [range(count)]
    with suppress(OutOfTime):
        # Long runs come first, so a search that is cut short has let go of the most.
        while pending:
            run = pending.pop(0)
            rest = [node for node in needed if node not in run]
            if rest and suffices(rest):
                needed = rest
            elif len(run) > 1:
                pending += (run[: len(run) // 2], run[len(run) // 2 :])
    return needed
