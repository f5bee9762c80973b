"""Says how each operator passes on a size that the server chooses: a batch's, or a length.

Nearly every export reads that size, to reshape a tensor or to index its rows. Such uses are
harmless, and their marks are dropped here. Any other use marks the result.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from enginesmith.core.tensors import Array
from enginesmith.doctor.graph.editing import attribute
from enginesmith.doctor.graph.operators import (
    ARITHMETIC,
    ELEMENTWISE,
    MOVES,
    READS_SHAPE,
    RESHAPES,
    named,
)
from enginesmith.doctor.proofs.row_marks import (
    ANY_SIZE,
    IRREGULAR,
    ROW_CODES,
    ROWS,
    SIZE,
    UNMARKED,
    Mark,
    Marks,
    Site,
    Unknown,
    each,
    is_constant_along,
    is_mixed,
    laid,
    union,
    with_bits,
)
from enginesmith.doctor.proofs.row_rules import result_marks
from enginesmith.doctor.proofs.size_records import SizeRecords

MEASURING = READS_SHAPE | named("SequenceLength EyeLike")
_COPYING = MOVES | named(
    """GatherND ScatterND SequenceAt SequenceInsert SequenceErase SequenceConstruct SplitToSequence
    ConcatFromSequence"""
)
_POLYNOMIAL = _COPYING | named("Add Sub Mul Neg ReduceProd")
# They give the same result for any number of equal elements.
_COUNT_BLIND = named("ReduceMax ReduceMin ReduceMean")
# They divide by the number of elements that they combine.
_AVERAGING = named(
    """ReduceMean GlobalAveragePool InstanceNormalization GroupNormalization LayerNormalization
    RMSNormalization MeanVarianceNormalization"""
)
_SLIDING = named("Conv ConvInteger QLinearConv MaxPool AveragePool LpPool")
_BEYOND_ANY_RUN = 2**24


@dataclass(frozen=True)
class FollowedSize:
    """The size that is followed, as it is in the last of several runs."""

    count: int
    # A row must not depend on its place in a batch, whereas a token may depend on its position.
    is_batch: bool
    records: SizeRecords
    # Inside a loop that takes one step for each row or position.
    is_stepping: bool = False


def measured_marks(site: Site, size: FollowedSize) -> Array:
    """Marks the result of an operator in MEASURING."""
    node, varying = site.node, np.array(_varying(site, size, 0), bool)
    if node.op_type == "Shape":
        return np.asarray(varying[attribute(node, "start") : attribute(node, "end")] * Mark(SIZE))
    if node.op_type == "EyeLike":
        return np.asarray(Mark(ANY_SIZE * (size.is_batch and varying.any())))
    return np.asarray(Mark(SIZE * varying.any()))


def sized_marks(site: Site, size: FollowedSize) -> Sequence[Marks]:
    """Marks each output with both its rows and the size. Raises Unknown."""
    if _counts(site):
        return [_counted_marks(site, size)]
    counts_from_end = not size.is_batch and _counts_from_end(site, size)
    site = _without_harmless_uses(site, size)
    marks = result_marks(site) if union(site.marks) else [UNMARKED] * len(site.outputs)
    if counts_from_end or _combines_along_size(site, size) or _treats_rows_unlike(site, size):
        return [with_bits(one, ANY_SIZE) for one in marks]
    if not union(list(marks)) & SIZE:
        return marks
    if not _is_polynomial(site):
        return [each(_made_irregular, one) for one in marks]
    if site.node.op_type in ARITHMETIC and not size.is_stepping:
        # The size cancels out, as in numel(x) / len(x).
        steady = size.records.steady_elements(site.node.outputs[0]) & (marks[0] == SIZE)
        return [np.where(steady, UNMARKED, marks[0])]
    return marks


def grows_unseen(site: Site, size: FollowedSize) -> bool:
    """Tells whether an axis that was alike in these runs grows at larger sizes, as in x[100:]."""
    op, result = site.node.op_type, site.outputs[0]
    if op not in _SLIDING | {"Slice", "SplitToSequence"}:
        return False
    before, after = _varying(site, size, 0), _varying_result(site, size)
    if op == "SplitToSequence":
        has_equal_parts = site.given(1) is not None and np.ndim(site.given(1)) == 0
        return has_equal_parts and before[attribute(site.node, "axis", 0)] and not any(after)
    if op in _SLIDING:
        return any(before[2:]) and not any(after[2:])
    if union(site.marks[1:]):  # Bounds that are computed have their own rule.
        return False
    axes, steps = _sliced_axes(site), _operand(site, 4, "steps")
    starts, ends = _operand(site, 1, "starts"), _operand(site, 2, "ends")
    parts = map(slice, starts, ends, steps if len(steps) else [1] * len(axes))
    return any(
        len(range(_BEYOND_ANY_RUN)[part]) != result.shape[axis]
        for axis, part in zip(axes, parts, strict=True)
        if before[axis] and not after[axis]
    )


def only_reshapes(branches: Sequence[ir.Graph]) -> bool:
    """Tells whether all branches give the same elements, as those of PyTorch's squeeze do."""

    def origin(value: ir.Value | None, graph: ir.Graph) -> ir.Value | None:
        while value and (node := value.producer()) and node.graph is graph:
            if node.op_type not in RESHAPES:
                break
            value = node.inputs[0]
        return value

    return len({tuple(origin(value, one) for value in one.outputs) for one in branches}) == 1


def only_collects(before: ir.Value, after: ir.Value) -> bool:
    """Tells whether a loop's step leaves this state as it is, or only stores a result in it."""
    value: ir.Value | None = after
    stores, is_read = False, False
    while value is not before:
        node = value.producer() if value else None
        if node is None or attribute(node, "reduction", "none") != "none":
            return False
        if node.op_type not in ("Identity", "Concat", "SequenceInsert", "ScatterND"):
            return False
        value, stores = node.inputs[0], stores or node.op_type != "Identity"
        is_read |= value is not None and len(value.uses()) > 1
    return not (stores and is_read)


def _varying(site: Site, size: FollowedSize, index: int) -> list[bool]:
    return size.records.varying_axes(site.node.inputs[index])


def _varying_result(site: Site, size: FollowedSize) -> list[bool]:
    return size.records.varying_axes(site.node.outputs[0])


def _has_data(site: Site) -> bool:
    return bool(union(site.marks) & ROWS)


def _counts(site: Site) -> bool:
    """Tells whether the node lists positions. Before Range, exporters used NonZero for that."""
    if site.node.op_type == "NonZero":
        return not union(site.marks) and site.inputs[0].ndim == 1 and bool(site.inputs[0].all())
    return site.node.op_type == "Range" and not _has_data(site)


def _counted_marks(site: Site, size: FollowedSize) -> Array:
    varies = any(_varying_result(site, size))
    if union(site.marks) and not varies:
        raise Unknown
    start_and_step = union(site.marks[::2])
    return np.asarray(Mark(start_and_step | SIZE * (size.is_batch and varies)))


def _made_irregular(marks: Array) -> Array:
    return np.where(marks & SIZE, marks | IRREGULAR, marks)


def _is_polynomial(site: Site) -> bool:
    op, result = site.node.op_type, site.outputs[0]
    if op == "Cast":
        return result.dtype != bool and np.array_equal(site.inputs[0], result)
    if op == "Div":
        with np.errstate(all="ignore"):
            return bool((result * site.inputs[1] == site.inputs[0]).all())
    return op in _POLYNOMIAL


# Each yields an input's index, and the bits that may be dropped from each of its elements.
_Uses = Iterator[tuple[int, Array | int]]


def _without_harmless_uses(site: Site, size: FollowedSize) -> Site:
    rule = _HARMLESS_USES.get(site.node.op_type)
    if rule is None or not union(site.marks) & SIZE:
        return site
    marks = list(site.marks)
    for index, bits in rule(site, size):
        if site.given(index) is not None:
            dropped = np.asarray(bits, Mark)
            # An irregular mark stays whole, unless both of its bits may go.
            is_harmless = (marks[index] & ANY_SIZE & ~dropped) == 0
            marks[index] = np.where(is_harmless, marks[index] & ROWS, marks[index])
    return replace(site, marks=marks)


def _as_shape(site: Site, size: FollowedSize) -> _Uses:
    """Allows a size as the result's shape, on the axes that were seen to vary.

    Where an axis stayed the same in these runs, it may change at a size that was not run.
    """
    index, varying = len(site.inputs) - 1, np.array(_varying_result(site, size), bool)
    yield index, varying[len(varying) - site.inputs[index].size :] * ANY_SIZE


def _as_unchanged_size(site: Site, size: FollowedSize) -> _Uses:
    index = 3 if site.node.op_type == "Resize" else 1
    before, after = site.inputs[0].shape, site.outputs[0].shape
    kept = {
        a for a, varies in enumerate(_varying(site, size, 0)) if varies and before[a] == after[a]
    }
    axes = attribute(site.node, "axes") or range(np.size(site.given(index)))
    yield index, np.array([axis % len(after) in kept for axis in axes]) * ANY_SIZE


def _finds_rows(site: Site, size: FollowedSize, axis: int) -> bool:
    """Tells whether an index on this axis of the first input may be computed from the size.

    The marks of the rows show whether such an index leaves its own row.
    """
    if size.is_batch:
        return _varying(site, size, 0)[axis]
    return not isinstance(site.marks[0], list) and not is_constant_along(site.marks[0] & ROWS, axis)


def _as_index(site: Site, size: FollowedSize) -> _Uses:
    if site.node.op_type == "SequenceInsert":
        yield 2, SIZE * size.is_stepping
    else:
        yield 1, SIZE * _finds_rows(site, size, attribute(site.node, "axis", 0))


def _as_indices(site: Site, size: FollowedSize) -> _Uses:
    first = attribute(site.node, "batch_dims", 0)
    axes = range(first, first + site.inputs[1].shape[-1])
    yield 1, np.array([_finds_rows(site, size, axis) for axis in axes]) * SIZE


def _as_parts(site: Site, size: FollowedSize) -> _Uses:
    yield 1, ANY_SIZE * _finds_rows(site, size, attribute(site.node, "axis", 0))


def _as_bounds(site: Site, size: FollowedSize) -> _Uses:
    axes, varying = _sliced_axes(site), _varying_result(site, size)
    finds_rows = np.array([_finds_rows(site, size, axis) for axis in axes])
    yield 1, finds_rows * ANY_SIZE | _takes_whole_axis(site, size) * SIZE
    # table[:length] is the same at every length, but table[:batch] gives each row its own part.
    is_prefix = [
        varying[axis]
        and (not size.is_batch or (not _has_data(site) and is_constant_along(site.inputs[0], axis)))
        for axis in axes
    ]
    yield 2, (finds_rows | is_prefix) * ANY_SIZE


def _takes_whole_axis(site: Site, size: FollowedSize) -> Array:
    """Tells for each sliced axis whether the slice is x[-len(x):], as T5's is."""
    axes = _sliced_axes(site)
    is_whole = _operand(site, 1, "starts") == -np.take(site.inputs[0].shape, axes)
    is_from_size = site.marks[1] == SIZE if len(site.marks) > 1 else False
    return np.asarray(is_whole & is_from_size & np.take(_varying(site, size, 0), axes))


def _as_same_size(site: Site, size: FollowedSize) -> _Uses:
    """Allows two readings of one size to be compared, as they compare alike at every size."""
    if union(site.marks) == SIZE and size.records.are_always_equal(*site.node.inputs):
        yield from ((0, SIZE), (1, SIZE))


def _as_depth(site: Site, size: FollowedSize) -> _Uses:
    yield 1, SIZE * (not size.is_batch)


def _as_steps(site: Site, size: FollowedSize) -> _Uses:
    is_forward = attribute(site.node, "direction", "forward") == "forward"
    yield 4, SIZE * (is_forward and not size.is_batch)


_HARMLESS_USES: dict[str, Callable[[Site, FollowedSize], _Uses]] = {
    **dict.fromkeys(named("Reshape Expand Tile ConstantOfShape"), _as_shape),
    **dict.fromkeys(named("Resize CenterCropPad AffineGrid"), _as_unchanged_size),
    **dict.fromkeys(named("Gather SequenceAt SequenceInsert"), _as_index),
    **dict.fromkeys(named("GatherND ScatterND"), _as_indices),
    **dict.fromkeys(named("Split SplitToSequence"), _as_parts),
    **dict.fromkeys(named("LSTM GRU RNN"), _as_steps),
    **dict.fromkeys(named("Equal Less LessOrEqual Greater GreaterOrEqual"), _as_same_size),
    "Slice": _as_bounds,
    "OneHot": _as_depth,
}


def _sliced_axes(site: Site) -> list[int]:
    axes = _operand(site, 3, "axes")
    return list(axes if len(axes) else range(len(_operand(site, 1, "starts"))))


def _operand(site: Site, index: int, name: str) -> Array:
    """Reads an input that older opsets hold as an attribute."""
    given = site.given(index)
    return np.ravel(attribute(site.node, name, ()) if given is None else given)


def _combines_along_size(site: Site, size: FollowedSize) -> bool:
    """Tells whether the node counts, as a sum over ones(batch) or a mean over a length does."""
    node = site.node
    # A tokenizer's padding varies from run to run, and its own rule shows that to be harmless.
    if node.op_type in ELEMENTWISE | _COPYING | {"TfIdfVectorizer"}:
        return False
    if node.op_type in _COUNT_BLIND and not union(site.marks):
        axes = np.flatnonzero(_varying(site, size, 0))
        if all(is_constant_along(site.inputs[0], int(axis)) for axis in axes):
            return False
    if not size.is_batch:
        # Masks hide padded places by their values, so only runs can judge how data is combined.
        is_running_sum = node.op_type == "CumSum" and not attribute(node, "reverse", 0)
        if is_running_sum or (_has_data(site) and node.op_type not in _AVERAGING):
            return False
    return any(
        _mixes(site, index, axis)
        for index, marks in enumerate(site.marks)
        if not isinstance(marks, list)
        for axis, varies in enumerate(_varying(site, size, index))
        if varies and is_constant_along(marks & ROWS, axis)
    )


def _mixes(site: Site, index: int, axis: int) -> bool:
    """Marks one axis of one input as if rows lay along it, and sees whether they meet."""
    marks = [UNMARKED.reshape([1] * np.ndim(data)) for data in site.inputs]
    shape = site.inputs[index].shape
    marks[index] = laid(np.resize(ROW_CODES, shape[axis]), axis, len(shape))
    with suppress(Unknown, ValueError, IndexError):
        results = result_marks(replace(site, marks=marks))
        return any(is_mixed(np.asarray(result, Mark)).any() for result in results)
    return True


def _treats_rows_unlike(site: Site, size: FollowedSize) -> bool:
    """Tells whether the node singles out some places of the batch, as y[0] = 0 does."""
    op, result, varying = site.node.op_type, site.outputs[0], _varying_result(site, size)
    if not size.is_batch or size.is_stepping or not any(varying) or isinstance(result, list):
        return False
    axes = [axis for axis, varies in enumerate(varying) if varies]
    if op == "Trilu" and any(varying[-2:]):
        return True
    if op == "Concat" and varying[axis := attribute(site.node, "axis")]:
        rows = {frozenset(np.unique(marks & ROWS)) - {0} for marks in site.marks}
        parts = [index for index, data in enumerate(site.inputs) if data.size]
        if len(rows - {frozenset()}) > 1 or not all(_varying(site, size, i)[axis] for i in parts):
            return True
    if op == "ScatterND":
        indices = site.inputs[1]
        written = (axis for axis in axes if axis < indices.shape[-1])
        if any(len(np.unique(indices[..., axis])) < result.shape[axis] for axis in written):
            return True
    # A constant must be the same for every row, however it was laid out.
    own = (axis for axis in axes if result.shape[axis] == size.count)
    return not union(site.marks) and not all(is_constant_along(result, axis) for axis in own)


def _counts_from_end(site: Site, size: FollowedSize) -> bool:
    """Tells whether the node reads x[-1] or the like, which padding moves."""
    if site.node.op_type == "Gather" and not union(site.marks[1]) & ROWS:
        varies = _varying(site, size, 0)[attribute(site.node, "axis", 0)]
        return varies and bool((site.inputs[1] < 0).any())
    if site.node.op_type == "Slice":
        starts, steps = _operand(site, 1, "starts"), _operand(site, 4, "steps")
        is_backward = (starts < 0) & ~_takes_whole_axis(site, size) | (
            steps < 0 if len(steps) else False
        )
        return bool((np.take(_varying(site, size, 0), _sliced_axes(site)) & is_backward).any())
    return False
