"""Runs a graph node by node, and marks every element with what it is computed from."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np
import onnx_ir as ir

from enginesmith.core.tensors import Array
from enginesmith.doctor.graph.editing import Unsupported, attribute, constant
from enginesmith.doctor.graph.evaluation import Data, run_node, sources
from enginesmith.doctor.graph.operators import RESHAPES
from enginesmith.doctor.proofs.row_marks import (
    ANY_SIZE,
    ROWS,
    SIZE,
    UNMARKED,
    Mark,
    Marks,
    Site,
    Unknown,
    along,
    either,
    is_constant_along,
    is_mixed,
    union,
    with_bits,
)
from enginesmith.doctor.proofs.row_rules import result_marks
from enginesmith.doctor.proofs.size_records import SizeRecords
from enginesmith.doctor.proofs.size_rules import (
    MEASURING,
    FollowedSize,
    grows_unseen,
    measured_marks,
    only_collects,
    only_reshapes,
    sized_marks,
)

# Enough for a loop over a few rows to end, and for any state to have met all that it will.
_STEPS = 6
_RECENT_CONSTANTS = 8


class Flow:
    """One run. It adds to `records` and, given a `size`, follows that as well as the rows."""

    def __init__(
        self, model: ir.Model, kept_elements: int, records: SizeRecords, size: FollowedSize | None
    ) -> None:
        self._model = model
        self._kept_elements = kept_elements
        self._records = records
        self._size = size
        self._values: dict[ir.Value, Data] = {}
        self._marks: dict[ir.Value | None, Marks] = {}
        # What a value's shape depends on, beyond what the records show.
        self._shape_marks: dict[ir.Value, int] = {}
        # Computed from weights alone, and so the same in every run.
        self._fixed: set[ir.Value | None] = set()
        # For a value in which rows are mixed, the first node that mixed them.
        self.mixed_at: dict[ir.Value, ir.Node] = {}
        # For a value that depends on the size, the node at which that size met a request's data.
        self.sized_at: dict[ir.Value, ir.Node] = {}
        # Each reading of a weight copies it, and a node reads its own several times.
        self._constant = lru_cache(_RECENT_CONSTANTS)(constant)
        records.begin_run()

    def value(self, value: ir.Value | None) -> Data:
        return self._values[value] if value in self._values else self._constant(value)

    def marks(self, value: ir.Value | None) -> Marks:
        if value in self._marks:
            return self._marks[value]
        return UNMARKED.reshape([1] * np.ndim(self.value(value)))

    def give(self, value: ir.Value, data: Data, marks: Marks) -> None:
        """Sets an input of the graph or of a subgraph."""
        self._records.add(value, data)
        self._set(value, data, marks, 0)

    def follow(self, graph: ir.Graph) -> None:
        last_user = {value: node for node in graph for value in sources(node)}
        for node in graph:
            self._step(node)
            for value in sources(node):
                data: Data = self._values.get(value)
                is_large = isinstance(data, np.ndarray) and data.size > self._kept_elements
                is_done = last_user[value] is node and value.graph is graph
                if is_large and is_done and not value.is_graph_output():
                    self._values[value] = np.broadcast_to(UNMARKED, np.shape(data))

    def _set(self, value: ir.Value, data: Data, marks: Marks, shape_marks: int) -> None:
        self._values[value], self._shape_marks[value] = data, shape_marks
        self._marks[value] = _fitted(marks, data, shape_marks)

    def _is_fixed(self, value: ir.Value | None) -> bool:
        return value in self._fixed or value not in self._values

    def _union(self, values: Iterable[ir.Value | None]) -> int:
        return union(list(map(self.marks, values)))

    def _step(self, node: ir.Node) -> None:
        read = sources(node)
        results = run_node(self._model, node, [self.value(value) for value in read])
        for value, data in results.items():
            if data is not None:
                self._records.add(value, data)
        outputs = [results.get(value) for value in node.outputs]
        shape_marks = union([self._shape_marks.get(value, 0) for value in read])
        marks: Sequence[Marks] = [UNMARKED] * len(outputs)
        if all(map(self._is_fixed, read)):
            self._fixed.update(node.outputs)
        elif node.op_type in MEASURING:
            site = self._site(node, outputs)
            measured = measured_marks(site, self._size) if self._size else UNMARKED
            marks, shape_marks = [with_bits(measured, shape_marks)], 0
        else:
            try:
                marks, deciding = self._through(node, outputs)
            except (Unknown, ValueError, IndexError):
                deciding = self._union(read)
            shape_marks |= deciding | (ANY_SIZE if deciding & SIZE else 0)
        for value, data, own in zip(node.outputs, outputs, marks, strict=False):
            if data is not None:
                self._set(value, data, own, shape_marks)
                self._blame(node, read, value)

    def _blame(self, node: ir.Node, read: list[ir.Value], value: ir.Value) -> None:
        parts = found if isinstance(found := self._marks[value], list) else [found]
        if any(is_mixed(part).any() for part in parts):
            self.mixed_at[value] = next(filter(None, map(self.mixed_at.get, read)), node)
        if (marks := union(parts)) & SIZE and marks & ROWS:
            earlier = (self.sized_at[one] for one in read if one in self.sized_at)
            self.sized_at[value] = next(earlier, node)

    def _site(self, node: ir.Node, outputs: list[Data]) -> Site:
        inputs, marks = list(map(self.value, node.inputs)), list(map(self.marks, node.inputs))
        return Site(self._model, node, inputs, marks, outputs, lambda i: self._span(node.inputs[i]))

    def _through(self, node: ir.Node, outputs: list[Data]) -> tuple[Sequence[Marks], int]:
        """Returns the marks of the outputs, and those that decide their shapes or what runs."""
        if node.op_type in ("If", "Loop", "Scan"):
            return {"If": self._if, "Loop": self._loop, "Scan": self._scan}[node.op_type](node)
        site = self._site(node, outputs)
        if node.op_type == "Where" and self._is_fixed(node.inputs[0]):
            return [np.where(site.inputs[0], *site.marks[1:])], 0
        if self._union(sources(node)) & ~union(site.marks):
            raise Unknown  # A subgraph of an operator with no rule reads marked values.
        if self._size:
            return sized_marks(site, self._size), ANY_SIZE * grows_unseen(site, self._size)
        return result_marks(site) if union(site.marks) else [UNMARKED] * len(outputs), 0

    def _if(self, node: ir.Node) -> tuple[Sequence[Marks], int]:
        names = ("then_branch", "else_branch")[:: 1 if self.value(node.inputs[0]).item() else -1]
        taken, other = (attribute(node, name) for name in names)
        deciding = self._union(node.inputs)
        if only_reshapes([taken, other]):
            deciding &= ROWS
        deciding |= self._call(taken)
        marks = list(map(self.marks, taken.outputs))
        with suppress(Unsupported):  # The other branch may be for other shapes.
            deciding |= self._call(other)
            marks = [
                _merged(*pair) for pair in zip(marks, map(self.marks, other.outputs), strict=True)
            ]
        return marks, deciding

    def _loop(self, node: ir.Node) -> tuple[Sequence[Marks], int]:
        body, (count, goes_on) = attribute(node, "body"), map(self.value, node.inputs[:2])
        # What the number of steps depends on, and what the shapes within a step depend on.
        ending, deciding = self._union(node.inputs[:2]), 0
        state = [(self.value(value), self.marks(value)) for value in node.inputs[2:]]
        collects = list(map(only_collects, body.inputs[2:], body.outputs[1:]))
        goes_on = np.array(True) if goes_on is None else goes_on
        steps: list[list[Marks]] = []
        while is_unfinished := goes_on.item() and (count is None or len(steps) < count.item()):
            if len(steps) == _STEPS:
                break
            with self._stepping(bool(ending & SIZE)) as place:
                counters = [(np.array(len(steps), np.int64), Mark(place)), (goes_on, UNMARKED)]
                deciding |= self._call(body, [*counters, *_marked(state, collects, place)])
            ending |= self._union(body.outputs[:1])
            (goes_on, _), *results = [(self.value(v), self.marks(v)) for v in body.outputs]
            state = results[: len(state)]
            steps.append([marks for _, marks in results[len(state) :]])
        scanned = (np.stack(np.broadcast_arrays(*marks)) for marks in zip(*steps, strict=True))
        scans = [along(marks, [0]) if is_unfinished else marks for marks in scanned]
        if not steps:
            raise Unknown
        state = _marked(state, collects, ANY_SIZE if ending & SIZE else 0)
        # Where the steps follow the size, the records show that in the shapes of the outputs.
        if any(any(self._varying(value)) for value in node.outputs):
            ending &= ROWS
        return [*(marks for _, marks in state), *scans], deciding | ending

    def _scan(self, node: ir.Node) -> tuple[Sequence[Marks], int]:
        body, count = attribute(node, "body"), attribute(node, "num_scan_inputs")
        state = [(self.value(value), self.marks(value)) for value in node.inputs[:-count]]
        collects = list(map(only_collects, body.inputs[:-count], body.outputs))
        axes = attribute(node, "scan_input_axes", [0] * count)
        slices = [
            (self.value(value).take(0, axis), along(self.marks(value), [axis]).take(0, axis))
            for value, axis in zip(node.inputs[-count:], axes, strict=True)
        ]
        deciding, follows_size = 0, self._varying(node.inputs[-1])[axes[-1]]
        for _ in range(_STEPS):
            with self._stepping(follows_size) as place:
                deciding |= self._call(body, [*_marked(state, collects, place), *slices])
            state = [(self.value(v), self.marks(v)) for v in body.outputs[: len(state)]]
        state = _marked(state, collects, ANY_SIZE if follows_size else 0)
        scanned = body.outputs[len(state) :]
        axes = attribute(node, "scan_output_axes", [0] * len(scanned))
        scans = map(np.expand_dims, map(self.marks, scanned), axes)
        return [*(marks for _, marks in state), *scans], deciding

    @contextmanager
    def _stepping(self, follows_size: bool) -> Iterator[int]:
        """Holds for one step of a loop. Yields the marks of whatever counts its steps."""
        outer = self._size
        if outer and follows_size:
            self._size = replace(outer, is_stepping=True)
        try:
            yield SIZE if outer and follows_size and outer.is_batch else 0
        finally:
            self._size = outer

    def _varying(self, value: ir.Value | None) -> list[bool]:
        varying = self._records.varying_axes(value)
        return varying if self._size else [False] * len(varying)

    def _call(self, graph: ir.Graph, arguments: Iterable[tuple[Data, Marks]] = ()) -> int:
        """Follows a subgraph. Returns the marks that the shapes of its outputs depend on."""
        for value, (data, marks) in zip(graph.inputs, arguments, strict=True):
            self.give(value, data if isinstance(data, list) else np.asarray(data), marks)
        self.follow(graph)
        return union([self._shape_marks.get(value, 0) for value in graph.outputs])

    def _span(self, value: ir.Value | None) -> tuple[Array, Array] | None:
        """Returns the lowest and highest values that any request can give an integer tensor."""
        data, node = self.value(value), value and value.producer()
        if data.dtype.kind != "i":
            return None
        if not union(self.marks(value)) & ROWS:
            return data, data
        if node and node.op_type in ("ArgMax", "ArgMin", "TopK") and value is node.outputs[-1]:
            axis = attribute(node, "axis", -1 if node.op_type == "TopK" else 0)
            size = self.value(node.inputs[0]).shape[axis]
            return np.zeros_like(data), np.full_like(data, size - 1)
        if node and node.op_type in RESHAPES | {"Cast"} and (span := self._span(node.inputs[0])):
            return span[0].reshape(data.shape), span[1].reshape(data.shape)
        if node and node.op_type == "Add":
            left, right = map(self._span, node.inputs)
            return left and right and (left[0] + right[0], left[1] + right[1])
        return None


def _marked(
    state: list[tuple[Data, Marks]], collects: list[bool], bits: int
) -> list[tuple[Data, Marks]]:
    """Adds `bits` to each part of a loop's state that can tell how many steps were taken."""
    pairs = zip(state, collects, strict=True)
    return [
        (data, marks if is_store else with_bits(marks, bits)) for (data, marks), is_store in pairs
    ]


def _merged(left: Marks, right: Marks) -> Marks:
    """Joins two branches' marks. If their shapes differ, the second's own rows do not count."""
    if isinstance(left, list) or isinstance(right, list):
        return with_bits(left, union(right) & ANY_SIZE)
    if left.ndim == right.ndim:
        with suppress(ValueError):
            return left | right
    return with_bits(left, union(right[is_mixed(right)]) | union(right) & ANY_SIZE)


def _fitted(marks: Marks, data: Data, everywhere: int) -> Marks:
    """Gives marks the rank of `data`, with a size of 1 on each axis where they do not change."""
    if isinstance(data, list):
        if not isinstance(marks, list) or len(marks) != len(data):
            marks = [either(marks) if isinstance(marks, list) else marks] * len(data)
        return list(map(partial(_fitted, everywhere=everywhere), marks, data))
    marks = np.asarray(marks, Mark)
    sizes = zip(marks.shape[::-1], data.shape[::-1], strict=False)
    if not marks.size or marks.ndim > data.ndim or any(a not in (1, b) for a, b in sizes):
        marks = np.array(union(marks), Mark)
    marks = marks.reshape((1,) * (data.ndim - marks.ndim) + marks.shape)
    for axis in range(marks.ndim):
        if is_constant_along(marks, axis):
            marks = marks.take([0], axis)
    return np.asarray(marks | Mark(everywhere))
