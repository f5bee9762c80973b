"""Which shapes to keep warm on a GPU. Pure functions."""

from collections.abc import Callable, Collection, Sequence

from enginesmith.backends.interface import CONTEXT_BYTES, GRAPH_BYTES, RunShape
from enginesmith.core.profiles import Profile
from enginesmith.core.signature import Signature
from enginesmith.core.tensors import FREE, Shape

LANES = 2
SHORTEST_BUCKET = 16

_POWERS = [2**exponent for exponent in range(31)]
# From 8 up, a step between the powers keeps the waste of rounding up under a third.
_FINE_STEPS = sorted([*_POWERS, *(power * 3 // 2 for power in _POWERS[3:])])


def batch_span(signature: Signature, profile: Profile) -> tuple[int, int] | None:
    """Returns the batch sizes that all inputs allow."""
    lows, highs = [], []
    for spec in signature.inputs:
        bounds, axis = profile.inputs[spec.name], spec.batch_axis
        if axis is not None:
            if bounds.values or not bounds.min:
                return None
            lows.append(bounds.min[axis])
            highs.append(_POWERS[-1] if bounds.max[axis] == FREE else bounds.max[axis])
    return (max(lows), min(highs)) if lows and max(lows) <= min(highs) else None


def batch_sizes(signature: Signature, profile: Profile) -> list[int]:
    if (span := batch_span(signature, profile)) is None:
        return []
    # With padding, every batch size costs a warm shape for each length.
    steps = _POWERS if signature.padding else _FINE_STEPS
    return sorted({span[1], *(size for size in steps if span[0] <= size <= span[1])} - {0})


def length_edges(signature: Signature) -> list[int]:
    """Returns the lengths at which a profile ends or the next one begins.

    No bucket reaches across one.
    """
    edges: set[int] = set()
    for name, axis in signature.padding.input_axes.items() if signature.padding else ():
        for profile in signature.profiles:
            edges |= {profile.inputs[name].min[axis] - 1, profile.inputs[name].max[axis]}
    return sorted(edge for edge in edges if edge > 0)


def length_buckets(signature: Signature) -> list[int]:
    return sorted({*length_edges(signature), *(p for p in _POWERS if p >= SHORTEST_BUCKET)})


def length_of(signature: Signature, shapes: Sequence[Shape]) -> int:
    """Returns the size of the padded axis."""
    axes = signature.padding.input_axes if signature.padding else {}
    pairs = zip(signature.inputs, shapes, strict=True)
    return next((shape[axes[spec.name]] for spec, shape in pairs if spec.name in axes), 0)


def with_length(signature: Signature, shapes: Sequence[Shape], length: int) -> tuple[Shape, ...]:
    axes = signature.padding.input_axes if signature.padding else {}
    return tuple(
        tuple(length if axis == axes.get(spec.name) else size for axis, size in enumerate(shape))
        for spec, shape in zip(signature.inputs, shapes, strict=True)
    )


def rows_of(signature: Signature, shapes: Sequence[Shape]) -> int:
    for spec, shape in zip(signature.inputs, shapes, strict=True):
        if shape and spec.batch_axis is not None:
            return shape[spec.batch_axis]
    return 1


def with_rows(signature: Signature, shapes: Sequence[Shape], rows: int) -> tuple[Shape, ...]:
    return tuple(
        shape if (axis := spec.batch_axis) is None else (*shape[:axis], rows, *shape[axis + 1 :])
        for spec, shape in zip(signature.inputs, shapes, strict=True)
    )


def corner(signature: Signature, index: int, which: str) -> RunShape:
    """Returns the `min`, `opt` or `max` shapes of a profile."""
    ranges = signature.profiles[index].inputs
    shapes = (
        spec.shape if ranges[spec.name].values else getattr(ranges[spec.name], which)
        for spec in signature.inputs
    )
    return RunShape(index, tuple(shapes))


def has_free_sizes(signature: Signature, index: int) -> bool:
    """Tells whether requests to that profile can differ in more than rows and a padded length."""
    low, high = (corner(signature, index, end).shapes for end in ("min", "max"))
    return not signature.padding and with_rows(signature, low, 1) != with_rows(signature, high, 1)


def wanted_shapes(signature: Signature) -> list[RunShape]:
    """Lists the shapes to warm, most useful first: the largest batches, which any request can round
    up to, then single rows, then ever finer steps between."""
    ranked = []
    for index, profile in enumerate(signature.profiles):
        best = corner(signature, index, "opt").shapes
        rows = [best]
        if signature.padding:
            rows = [with_length(signature, best, length) for length in length_buckets(signature)]
        else:
            ranked.append((1, RunShape(index, best)))
        sizes = batch_sizes(signature, profile)
        if has_free_sizes(signature, index):
            # Few requests may have the opt sizes, and each warm shape costs a compile on RTX.
            sizes = sizes[:1] + sizes[1:][-1:]
        for size, rank in _ranks(sizes).items():
            ranked += [
                (rank, RunShape(index, with_rows(signature, shapes, size))) for shapes in rows
            ]
    run_shapes = dict.fromkeys(
        run_shape for _, run_shape in sorted(ranked, key=lambda pair: pair[0])
    )
    return [run_shape for run_shape in run_shapes if _is_needed(signature, run_shape)]


def fit_ladder(
    run_shapes: Sequence[RunShape],
    lane_bytes: Callable[[RunShape], int | None],
    cap: int,
    shares_contexts: bool,
) -> list[RunShape]:
    """Returns the shapes that fit under `cap` together, in order. Buffers may take half of it."""
    chosen: list[RunShape] = []
    room = 0
    for run_shape in run_shapes:
        size = lane_bytes(run_shape)
        if size is None or LANES * size > cap // 2:
            continue
        if ladder_bytes(max(room, size), [*chosen, run_shape], shares_contexts) <= cap:
            room = max(room, size)
            chosen.append(run_shape)
    return chosen


def ladder_bytes(room: int, run_shapes: Collection[RunShape], shares_contexts: bool) -> int:
    """Estimates the GPU memory of all lanes, if each has those shapes and `room` for buffers."""
    if not shares_contexts:
        return LANES * (room + len(run_shapes) * CONTEXT_BYTES)
    profiles = len({run_shape.profile for run_shape in run_shapes})
    return LANES * (room + profiles * CONTEXT_BYTES + (len(run_shapes) - profiles) * GRAPH_BYTES)


def _ranks(sizes: list[int]) -> dict[int, int]:
    ranks = dict.fromkeys(sizes[:1], 1) | dict.fromkeys(sizes[-1:], 0)
    spans, rank = [(0, len(sizes) - 1)], 2
    while spans := [(low, high) for low, high in spans if high - low > 1]:
        ranks |= {sizes[(low + high) // 2]: rank for low, high in spans}
        spans = [
            half
            for low, high in spans
            for half in ((low, (low + high) // 2), ((low + high) // 2, high))
        ]
        rank += 1
    return ranks


def _is_needed(signature: Signature, run_shape: RunShape) -> bool:
    """Tells whether the shape lies in its profile, and in no other that was added for such
    shapes."""
    profile = signature.profiles[run_shape.profile]
    if any(bounds.values for bounds in profile.inputs.values()):
        return False
    extents = {
        spec.name: shape for spec, shape in zip(signature.inputs, run_shape.shapes, strict=True)
    }
    has_own = any(
        p.added and p.name == profile.name and p.holds(extents) for p in signature.profiles
    )
    return profile.holds(extents) and (profile.added or not has_own)
