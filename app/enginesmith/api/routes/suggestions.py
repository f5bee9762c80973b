"""The profiles that a model's traffic suggests. Pure functions."""

import bisect
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from enginesmith.backends import ladder
from enginesmith.core.profiles import SUGGESTED_PREFIX, Profile, Range
from enginesmith.core.signature import Signature
from enginesmith.core.tensors import FREE, Shape, fits
from enginesmith.core.traffic import Seen
from enginesmith.options.shapes import MAX_PROFILES

# A shape earns a profile of its own with this part of the requests.
HOT_SHARE = 0.15
MAX_HOT = 3
# The rest of the refused requests, the largest, are taken for mistakes.
REFUSALS_COVERED = 0.95

Ranges = dict[str, Range]
Shapes = tuple[Shape, ...]


def suggest_profiles(
    signature: Signature, histogram: Sequence[Seen], tried: Iterable[Ranges] = ()
) -> list[Profile]:
    """Suggests new profiles: a wider one for what was refused, and narrow ones for what is
    common.

    `tried` are those that the build was asked for. It may have cut them back or left them out.
    """
    if signature.pipeline:
        return []
    if any(bounds.values for bounds in signature.profiles[0].inputs.values()):
        return []  # Only shapes are counted, not the values of shape tensors.
    usable = {shapes: seen for seen in histogram if (shapes := _shapes_for(signature, seen))}
    refused = {
        shapes: seen.requests
        for shapes, seen in usable.items()
        if seen.refused and not _takers(signature, shapes)
    }
    candidates = [*_widened(signature, refused), *_narrowed(signature, usable)]
    known = [*(profile.inputs for profile in signature.profiles), *tried]
    taken = {profile.name for profile in signature.profiles}
    names = (name for n in itertools.count(1) if (name := f"{SUGGESTED_PREFIX}{n}") not in taken)
    fresh = [ranges for ranges in candidates if not any(_same_span(ranges, k) for k in known)]
    room = MAX_PROFILES - len(signature.stated_profiles())
    return [Profile(name, ranges) for ranges, name in zip(fresh[:room], names, strict=False)]


def _shapes_for(signature: Signature, seen: Seen) -> Shapes | None:
    """Returns the seen shapes in the order of the inputs, or None if no profile could take them.

    They may have been meant for another version.
    """
    given = dict(seen.shapes)
    shapes = tuple(given.get(spec.name, (0,)) for spec in signature.inputs)
    is_possible = len(given) == len(shapes) and all(
        fits(shape, spec.shape) and all(size > 0 for size in shape)
        for shape, spec in zip(shapes, signature.inputs, strict=True)
    )
    return shapes if is_possible else None


def _takers(signature: Signature, shapes: Shapes) -> list[Profile]:
    extents = dict(zip((spec.name for spec in signature.inputs), shapes, strict=True))
    return [profile for profile in signature.stated_profiles() if profile.holds(extents)]


def _widened(signature: Signature, refused: Mapping[Shapes, int]) -> list[Ranges]:
    if not refused:
        return []
    volumes: Counter[int] = Counter()
    for shapes, count in refused.items():
        volumes[_volume(shapes)] += count
    limit = _quantile(volumes, REFUSALS_COVERED)
    covered = [shapes for shapes in refused if _volume(shapes) <= limit]
    commonest = max(covered, key=refused.__getitem__)
    # It takes in the largest profile too, so that it batches as well and leaves no gap.
    base = max(
        signature.stated_profiles(), key=lambda p: _volume([b.max for b in p.inputs.values()])
    )
    ranges = {}
    for index, spec in enumerate(signature.inputs):
        bounds, shapes = base.inputs[spec.name], tuple(shapes[index] for shapes in covered)
        highs = (
            FREE if sizes[0] == FREE else max(sizes)
            for sizes in zip(bounds.max, *shapes, strict=True)
        )
        lows = map(min, zip(bounds.min, *shapes, strict=True))
        ranges[spec.name] = Range(tuple(lows), commonest[index], tuple(highs))
    return [ranges]


def _narrowed(signature: Signature, usable: Mapping[Shapes, Seen]) -> list[Ranges]:
    batch_sizes: dict[Shapes, Counter[int]] = defaultdict(Counter)
    for shapes, seen in usable.items():
        batch_sizes[_kind(signature, shapes)].update(seen.batch_sizes)
    total = sum(sizes.total() for sizes in batch_sizes.values())
    hot = sorted(batch_sizes, key=lambda kind: -batch_sizes[kind].total())[:MAX_HOT]
    narrowed = (
        _narrow(signature, kind, batch_sizes[kind])
        for kind in hot
        if total and batch_sizes[kind].total() >= HOT_SHARE * total
    )
    return [ranges for ranges in narrowed if ranges]


def _kind(signature: Signature, shapes: Shapes) -> Shapes:
    """Returns what requests that share a run have in common."""
    if signature.padding:
        buckets = ladder.length_buckets(signature)
        index = bisect.bisect_left(buckets, ladder.length_of(signature, shapes))
        shapes = ladder.with_length(signature, shapes, buckets[min(index, len(buckets) - 1)])
    return ladder.with_rows(signature, shapes, 1) if signature.batchable else shapes


def _narrow(signature: Signature, kind: Shapes, batch_sizes: Counter[int]) -> Ranges | None:
    corners = (kind, kind, kind)
    if signature.batchable:
        usual = _quantile(batch_sizes, 0.5)
        parents = _takers(signature, ladder.with_rows(signature, kind, usual))
        if not parents:
            return None
        steps = max((ladder.batch_sizes(signature, parent) for parent in parents), key=max)
        low, best, high = (
            steps[min(bisect.bisect_left(steps, size), len(steps) - 1)]
            for size in (_quantile(batch_sizes, 0.1), usual, _quantile(batch_sizes, 0.9))
        )
        if any(_varies_within_a_row(signature, parent) for parent in parents):
            # The gain comes from fixing the other axes, so every batch size should share in it.
            low, high = steps[0], steps[-1]
        corners = (
            ladder.with_rows(signature, kind, low),
            ladder.with_rows(signature, kind, best),
            ladder.with_rows(signature, kind, high),
        )
    elif not _takers(signature, kind):
        return None
    if signature.padding:
        length = ladder.length_of(signature, kind)
        below = [bucket for bucket in ladder.length_buckets(signature) if bucket < length]
        shortest = ladder.with_length(signature, corners[0], max(below, default=0) + 1)
        corners = (shortest, *corners[1:])
    return {
        spec.name: Range(smallest, usual, largest)
        for spec, smallest, usual, largest in zip(signature.inputs, *corners, strict=True)
    }


def _varies_within_a_row(signature: Signature, profile: Profile) -> bool:
    ranges = [profile.inputs[spec.name] for spec in signature.inputs]
    smallest = ladder.with_rows(signature, [bounds.min for bounds in ranges], 1)
    return smallest != ladder.with_rows(signature, [bounds.max for bounds in ranges], 1)


def _same_span(ours: Ranges, theirs: Ranges) -> bool:
    return all(
        name in theirs and (b.min, b.max) == (theirs[name].min, theirs[name].max)
        for name, b in ours.items()
    )


def _volume(shapes: Sequence[Shape]) -> int:
    return sum(abs(math.prod(shape)) for shape in shapes)


def _quantile(counts: Counter[int], part: float) -> int:
    values = sorted(counts)
    running = list(itertools.accumulate(counts[value] for value in values))
    return values[bisect.bisect_left(running, part * running[-1])]
