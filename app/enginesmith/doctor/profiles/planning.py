"""Settles a build's profiles, and shows that the model runs at their corners."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from enginesmith.backends.interface import RunError
from enginesmith.core.profiles import Profile
from enginesmith.core.tensors import FREE
from enginesmith.doctor.profiles.default_profile import choose_spans, unchecked_spans
from enginesmith.doctor.profiles.prober import COST_CAP, Prober
from enginesmith.doctor.profiles.space import CORNERS, Sizes, Space, Spans, corners, resized
from enginesmith.doctor.profiles.stated_profiles import Stated
from enginesmith.doctor.proofs.reference import Exhausted, FixedBatch

# What the cases of all profiles may take together, and what one may.
REFERENCE_BYTES = 2**28
CASE_BYTES = 2**26
_MULTIPLES = (2, 4, 8, 16, 32, 64, 128, 14)


@dataclass(frozen=True)
class PlannedProfile:
    name: str
    # The sizes that are tried. All are finite, though the profile's own may not be.
    spans: Spans
    # The axes that the service chose.
    chosen: tuple[int, ...]
    # Where these differ from `spans`, the engine takes any size that the model does.
    published: Spans

    def profile(self, space: Space) -> Profile:
        return space.profile(self.name, self.published)

    def cases(self, space: Space, cap: int) -> list[Sizes]:
        """Its corners, shrunk to what a CPU runs quickly."""
        floor = corners(self.spans)[0]
        return list(dict.fromkeys(space.shrink(sizes, floor, cap) for sizes in corners(self.spans)))

    def lies_within(self, other: "PlannedProfile") -> bool:
        pairs = zip(self.spans, other.spans, strict=True)
        return all(theirs[0] <= ours[0] and ours[2] <= theirs[2] for ours, theirs in pairs)

    def pinned(self, base: Sizes, places: Collection[int]) -> "PlannedProfile":
        """With one size for each of `places` that the service chose."""
        pins = {place: (base[place],) * 3 for place in self.chosen if place in places}

        def pin(spans: Spans) -> Spans:
            return tuple(pins.get(place, span) for place, span in enumerate(spans))

        return replace(self, spans=pin(self.spans), published=pin(self.published))


@dataclass(frozen=True)
class BadCorner:
    profile: PlannedProfile
    corner: str
    sizes: Sizes
    error: RunError


class ProfilePlanner:
    def __init__(self, prober: Prober, base: Sizes | None, profile_count: int) -> None:
        """`base` are sizes that the original runs, if any are known."""
        self._prober = prober
        self._space = prober.space
        self._base = base
        self.case_cap = COST_CAP
        if base is not None:
            budget = min(CASE_BYTES, REFERENCE_BYTES // (4 * profile_count))
            size = max(prober.case(base).nbytes, 1)
            self.case_cap = min(COST_CAP, self._space.cost(base) * budget // size)

    def plan(self, name: str, stated: Stated, unbounded: bool, padded: bool) -> PlannedProfile:
        """With `unbounded`, open axes other than the batch get no upper limit."""
        stated = self._borrow(stated, by_role=False)
        finite = tuple(s and (s[0], s[1], max(s[1:])) for s in stated)
        if self._base is None:
            spans = unchecked_spans(self._space, finite)
        else:
            spans = choose_spans(self._prober, finite, self._base, far=unbounded and padded)
            borrowed = self._borrow(finite, by_role=True)
            if borrowed != finite and not self._works(spans):
                return self.plan(name, self._borrow(stated, by_role=True), unbounded, padded)
        # Padding rounds lengths up, and must not pass a limit that the model has.
        limited = unbounded and padded and self._has_longest(spans, stated)
        published = []
        for axis, span, given in zip(self._space.axes, spans, stated, strict=True):
            if given is None and unbounded and axis.role not in ("batch", "required", "value"):
                high = span[2] if limited and axis.role == "length" else FREE
                given = (min(span[0], 1), span[1], high)
            published.append(given or span)
        chosen = tuple(place for place, span in enumerate(stated) if span is None)
        return PlannedProfile(name, spans, chosen, tuple(published))

    def bad_corner(self, planned: PlannedProfile) -> BadCorner | None:
        failures = (BadCorner(planned, *found) for found in self._failures(planned.spans))
        return next(failures, None)

    def baked_rows(self, bad: BadCorner) -> FixedBatch | None:
        """If the corner fails only for its batch size, how to run it a few rows at a time."""
        space = self._space
        if self._base is None or not space.has_leading_batch():
            return None
        if self._prober.works(
            resized(bad.sizes, space.batch, max(bad.sizes[p] for p in space.batch))
        ):
            return None  # The inputs only disagree on it.
        rows = FixedBatch(self._base[space.batch[0]], space.batched_inputs())
        return rows if self._prober.works(resized(bad.sizes, space.batch, rows.size)) else None

    def corrected(self, planned: PlannedProfile) -> PlannedProfile | None:
        """A profile near this one whose corners the model runs."""
        spans = next(filter(self._works, self._corrections(planned.spans)), None)
        return None if spans is None else replace(planned, spans=spans, published=spans)

    def _has_longest(self, spans: Spans, stated: Stated) -> bool:
        places = [place for place in self._space.of_role("length") if stated[place] is None]
        if self._base is None or not places:
            return False
        error = self._prober.failure(resized(self._base, places, spans[places[0]][2] + 1))
        return error is not None and not isinstance(error, Exhausted)

    def _works(self, spans: Spans) -> bool:
        return next(self._failures(spans), None) is None

    def _failures(self, spans: Spans) -> Iterator[tuple[str, Sizes, RunError]]:
        if self._base is None:
            return
        space, floor = self._space, corners(spans)[0]
        for corner, sizes in zip(CORNERS, corners(spans), strict=True):
            fewer = space.shrink(sizes, floor, self.case_cap, only_batch=True)
            tried = space.shrink(fewer, floor, COST_CAP)
            error = self._prober.failure(tried)
            # A picture size of our own making may fail where the user's would not.
            ours = any(tried[place] != sizes[place] for place in space.of_role("spatial", "value"))
            if error and not isinstance(error, Exhausted) and not ours:
                yield corner, tried, error

    def _borrow(self, stated: Stated, by_role: bool) -> Stated:
        """Open axes take the range of a stated one that has their name, or their role."""
        known = [(axis, span) for axis, span in zip(self._space.axes, stated, strict=True) if span]
        filled = []
        for axis, span in zip(self._space.axes, stated, strict=True):
            alike = [s for other, s in known if axis.name and other.name == axis.name]
            if by_role or axis.role == "batch":
                alike += [s for o, s in known if (o.role, o.index) == (axis.role, axis.index)]
            filled.append(span or next(iter(alike), None))
        return tuple(filled)

    def _corrections(self, spans: Spans) -> Iterator[Spans]:
        space, base = self._space, self._base
        assert base is not None
        spans = tuple(
            (axis.required,) * 3 if axis.required else span
            for axis, span in zip(space.axes, spans, strict=True)
        )
        yield spans
        sized = space.of_role("length", "spatial", "value")
        for step in _MULTIPLES:
            yield tuple(_rounded(s, step) if place in sized else s for place, s in enumerate(spans))
        others = [place for place in range(len(spans)) if place not in space.batch]
        for places in (others, space.batch, range(len(spans))):
            reached = [
                self._prober.furthest(base, _mixed(base, sizes, places)) for sizes in corners(spans)
            ]
            yield tuple(
                _ordered(*(sizes[place] for sizes in reached)) if place in places else span
                for place, span in enumerate(spans)
            )
        yield tuple((size,) * 3 for size in base)


def _mixed(base: Sizes, sizes: Sizes, places: Collection[int]) -> Sizes:
    return tuple(sizes[place] if place in places else size for place, size in enumerate(base))


def _ordered(*sizes: int) -> tuple[int, int, int]:
    low, best, high = sorted(sizes)
    return low, best, high


def _rounded(span: tuple[int, int, int], step: int) -> tuple[int, int, int]:
    low, best, high = (max(size // step, 1) * step for size in span)
    return low, best, high
