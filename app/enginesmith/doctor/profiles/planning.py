"""Settles a build's profiles, and shows that the model runs at their corners."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from enginesmith.backends.interface import RunError
from enginesmith.core.profiles import Profile
from enginesmith.core.tensors import FREE
from enginesmith.doctor.profiles.caches import empty_at_first
from enginesmith.doctor.profiles.default_profile import Choice, SizeChooser, summed, unchecked_spans
from enginesmith.doctor.profiles.inputs import is_latent
from enginesmith.doctor.profiles.prober import COST_CAP, Prober
from enginesmith.doctor.profiles.space import (
    CORNERS,
    Role,
    Sizes,
    Space,
    Span,
    Spans,
    corners,
    resized,
)
from enginesmith.doctor.profiles.stated_profiles import Stated
from enginesmith.doctor.profiles.work import TRIAL_WORK
from enginesmith.doctor.proofs.reference import Exhausted, FixedBatch

# What the cases of all profiles may take together, and what one may.
REFERENCE_BYTES = 2**28
CASE_BYTES = 2**26
_MULTIPLES = (2, 4, 8, 16, 32, 64, 128, 14)
_MODEST: dict[Role, tuple[int, int]] = {"batch": (1, 8), "length": (2, 512), "spatial": (32, 640)}
_LEAST_LATENT_SIDE = 8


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
        """Returns its corners, shrunk to what a CPU runs quickly."""
        floor = corners(self.spans)[0]
        return list(dict.fromkeys(space.shrink(sizes, floor, cap) for sizes in corners(self.spans)))

    def lies_within(self, other: "PlannedProfile") -> bool:
        pairs = zip(self.spans, other.spans, strict=True)
        return all(theirs[0] <= ours[0] and ours[2] <= theirs[2] for ours, theirs in pairs)

    def pinned(self, space: Space, base: Sizes, places: Collection[int]) -> "PlannedProfile":
        """Returns the profile with one size for each of `places` that the service chose."""
        return self.with_spans(space, {p: (base[p],) * 3 for p in self.chosen if p in places})

    def narrowed(self, space: Space, top: bool) -> "PlannedProfile":
        """Returns the profile without the tiny sizes that the service chose and, with `top`,
        without the largest."""
        spans = {}
        for place in self.chosen:
            low, best, high = self.spans[place]
            least, most = _MODEST.get(space.axes[place].role, (low, high))
            least = _LEAST_LATENT_SIDE if is_latent(space, space.axes[place]) else least
            step = space.structure.steps[place]
            least, most = -(-least // step) * step, most // step * step
            least = best if high < 2 * best else least  # A narrow range has no size to spare.
            high = max(best, min(high, most)) if top else high
            spans[place] = (min(best, max(low, least)), best, high)
        return self.with_spans(space, spans)

    def with_spans(self, space: Space, changes: Mapping[int, Span]) -> "PlannedProfile":
        given = tuple(None if p in self.chosen else span for p, span in enumerate(self.spans))
        spans = summed(space, given, tuple(changes.get(p, s) for p, s in enumerate(self.spans)))
        triples = zip(spans, self.spans, self.published, strict=True)
        published = tuple(shown if new == old else new for new, old, shown in triples)
        return replace(self, spans=spans, published=published)


@dataclass(frozen=True)
class BadCorner:
    profile: PlannedProfile
    corner: str
    sizes: Sizes
    error: RunError


class ProfilePlanner:
    def __init__(
        self, prober: Prober, base: Sizes | None, chooser: SizeChooser | None, profile_count: int
    ) -> None:
        """Prepares to plan profiles.

        `base` are sizes that the original runs. With none known, there is no `chooser`.
        """
        self._chooser = chooser
        self._prober = prober
        self._space = prober.space
        self._base = base
        self.case_cap = COST_CAP
        if base is not None:
            budget = min(CASE_BYTES, REFERENCE_BYTES // (4 * profile_count))
            size = max(prober.case(base).nbytes, 1)
            cost = self._space.cost(base)
            self.case_cap = min(COST_CAP, cost * budget // size)
            if prober.estimator and prober.estimator.depends_on_values:
                # Its inputs are small beside what it makes of them, as a speech model's are.
                affordable = cost * TRIAL_WORK // max(prober.estimator.work(base), 1)
                self.case_cap = min(self.case_cap, max(affordable, cost))

    def plan(self, name: str, stated: Stated, unbounded: bool, alone: bool) -> list[PlannedProfile]:
        """Plans a profile.

        With `unbounded`, an open axis has no upper end unless the model showed one. Unless it must
        stand `alone`, a decoder gets profiles for a long past and a long prompt.
        """
        space, stated = self._space, self._borrow(stated)
        finite = tuple(s and (s[0], s[1], max(s[1:])) for s in stated)
        if self._chooser is None:
            choices = [Choice(unchecked_spans(space, finite))]
        else:
            choices = self._chooser.choose(finite)[: 1 if alone else None]
        chosen = tuple(place for place, span in enumerate(stated) if span is None)
        emptied = empty_at_first(self._prober, self._base) if unbounded and self._base else []
        planned: list[PlannedProfile] = []
        for choice in choices:
            published = [given or span for given, span in zip(stated, choice.spans, strict=True)]
            for place in chosen if unbounded else ():
                role, (low, best, _) = space.axes[place].role, published[place]
                if role not in ("batch", "required", "value") and place not in choice.capped:
                    published[place] = (low if self._chooser else min(low, 1), best, FREE)
                if place in emptied:
                    published[place] = (0, *published[place][1:])
            derived = zip(*map(space.with_derived, corners(tuple(published))), strict=True)
            planned.append(
                PlannedProfile(choice.name or name, choice.spans, chosen, tuple(derived))
            )
        return planned

    def bad_corner(self, planned: PlannedProfile) -> BadCorner | None:
        failures = (BadCorner(planned, *found) for found in self._failures(planned.spans))
        return next(failures, None)

    def baked_rows(self, bad: BadCorner) -> FixedBatch | None:
        """Says how to run a corner a few rows at a time, if it fails only for its batch size."""
        space = self._space
        if self._base is None or not space.has_leading_batch():
            return None
        if self._prober.works(
            resized(bad.sizes, space.batch, max(bad.sizes[p] for p in space.batch))
        ):
            return None  # The inputs only disagree on it.
        rows = FixedBatch(self._base[space.batch[0]], list(space.batch_axes()))
        return rows if self._prober.works(resized(bad.sizes, space.batch, rows.size)) else None

    def corrected(self, planned: PlannedProfile) -> PlannedProfile | None:
        """Finds a profile near this one whose corners the model runs."""
        spans = next(filter(self._works, self._corrections(planned.spans)), None)
        return None if spans is None else replace(planned, spans=spans, published=spans)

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

    def _borrow(self, stated: Stated) -> Stated:
        """Gives open axes the range of a stated one of their dimension."""
        numbers = self._space.structure.dimensions
        known = {number: span for number, span in zip(numbers, stated, strict=True) if span}
        return tuple(s or known.get(number) for number, s in zip(numbers, stated, strict=True))

    def _corrections(self, spans: Spans) -> Iterator[Spans]:
        space, base = self._space, self._base
        assert base is not None
        spans = tuple(
            (axis.required,) * 3 if axis.required else span
            for axis, span in zip(space.axes, spans, strict=True)
        )
        yield spans
        sized = space.of_role("length", "spatial", "value")
        steps = space.structure.steps
        rounded = tuple(_rounded(s, steps[p]) if p in sized else s for p, s in enumerate(spans))
        yield summed(space, (None,) * len(spans), rounded)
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
