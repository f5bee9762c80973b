"""Follows the rows of a batch through the graph, to see whether one can reach another's answer.

No list of test values can show that: `isinf(x).any() ? 0 : x` passes nearly all of them. So the
graph is run for its shapes, and every element is marked with the rows that it is computed from.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from enginesmith.backends.messages import without_noise
from enginesmith.core.tensors import Array, Arrays, Shape
from enginesmith.doctor.graph import graph_files
from enginesmith.doctor.graph.editing import (
    Unsupported,
    attribute,
    constant,
    label,
    nodes_of,
    type_of,
)
from enginesmith.doctor.graph.evaluation import Data, run_node, sources
from enginesmith.doctor.graph.shape_inference import infer, tidy
from enginesmith.doctor.proofs.row_marks import (
    ROW_CODES,
    UNMARKED,
    Marks,
    Site,
    Unknown,
    along,
    either,
    is_mixed,
    union,
)
from enginesmith.doctor.proofs.row_rules import result_marks
from enginesmith.doctor.repairs import masks

MOST_ROWS = len(ROW_CODES)
# Enough for a loop over a few rows to end, and for any state to have met all that it will.
_STEPS = 6
# Values up to this size for each row are kept, as they may be the parts of an index.
_KEPT_ELEMENTS = 2048
_SHAPE_ONLY = ("Shape", "Size", "SequenceLength", "EyeLike")
_RESHAPING = ("Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "Flatten")


def crossing(
    path: Path, inputs: Arrays, input_axes: Mapping[str, int], output_axes: Mapping[str, int]
) -> str | None:
    """How one row can change another's answer. None if none can. It takes up to MOST_ROWS."""
    model = graph_files.load(path)
    if model.functions:
        InlinePass()(model)
    if any(node.op_type == "NonZero" for node in nodes_of(model)):
        # y[mask] = ... lists places across the whole batch, and yet moves nothing between rows.
        infer(model)
        masks.as_where(model, ["NonZero"])
        tidy(model)
    rows = max(inputs[name].shape[axis] for name, axis in input_axes.items())
    flow = _Flow(model, rows * _KEPT_ELEMENTS)
    for value in model.graph.inputs:
        array = inputs[str(value.name)].astype(type_of(value).numpy())
        axis = input_axes.get(str(value.name))
        flow.set(value, array, UNMARKED if axis is None else _own_rows(array.shape, axis))
    try:
        flow.follow(model.graph)
    except Unsupported as error:
        return f"its rows cannot be followed through the graph ({without_noise(str(error))})"
    for value in (value for value in model.graph.outputs if value.name in output_axes):
        own = _own_rows(flow.value(value).shape, output_axes[str(value.name)])
        if (flow.marks(value) & ~own).any():
            node = flow.mixed_at.get(value)
            where = f", from node '{label(node)}' ({node.op_type}) on" if node else ""
            return f"a row of output '{value.name}' can depend on the other rows{where}"
    return None


def _own_rows(shape: Shape, axis: int) -> Array:
    codes = ROW_CODES[: shape[axis]]
    return codes.reshape([-1 if index == axis else 1 for index in range(len(shape))])


class _Flow:
    def __init__(self, model: ir.Model, kept_elements: int) -> None:
        self._model = model
        self._kept_elements = kept_elements
        self._values: dict[ir.Value, Data] = {}
        self._marks: dict[ir.Value | None, Marks] = {}
        # The rows whose data a value's shape depends on.
        self._shape_marks: dict[ir.Value, int] = {}
        # Computed from weights alone, and so the same in every run.
        self._fixed: set[ir.Value | None] = set()
        self.mixed_at: dict[ir.Value, ir.Node] = {}

    def value(self, value: ir.Value | None) -> Data:
        return self._values[value] if value in self._values else constant(value)

    def marks(self, value: ir.Value | None) -> Marks:
        if value in self._marks:
            return self._marks[value]
        return UNMARKED.reshape([1] * np.ndim(self.value(value)))

    def set(self, value: ir.Value, data: Data, marks: Marks, shape_marks: int = 0) -> None:
        self._values[value], self._shape_marks[value] = data, shape_marks
        self._marks[value] = _fitted(marks, data, shape_marks)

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

    def _is_fixed(self, value: ir.Value | None) -> bool:
        return value in self._fixed or value not in self._values

    def _step(self, node: ir.Node) -> None:
        read = sources(node)
        results = run_node(self._model, node, [self.value(value) for value in read])
        outputs = [results.get(value) for value in node.outputs]
        reaching = union([union(self.marks(value)) for value in read])
        shape_marks = union([self._shape_marks.get(value, 0) for value in read])
        marks: Sequence[Marks] = [UNMARKED] * len(outputs)
        if all(map(self._is_fixed, read)):
            self._fixed.update(node.outputs)
        if node.op_type in _SHAPE_ONLY:
            marks, shape_marks = [np.uint8(shape_marks)], 0
        elif reaching:
            try:
                marks, deciding = self._through(node, outputs)
                shape_marks |= deciding
            except (Unknown, ValueError, IndexError):
                shape_marks |= reaching
        earlier = next((self.mixed_at[value] for value in read if value in self.mixed_at), None)
        for value, data, own in zip(node.outputs, outputs, marks, strict=False):
            if data is not None:
                self.set(value, data, own, shape_marks)
                parts = found if isinstance(found := self._marks[value], list) else [found]
                if any(is_mixed(part).any() for part in parts):
                    self.mixed_at[value] = earlier or node

    def _through(self, node: ir.Node, outputs: list[Data]) -> tuple[Sequence[Marks], int]:
        """The marks of the outputs, and the rows whose data decides what the node runs."""
        if node.op_type in ("If", "Loop", "Scan"):
            return {"If": self._if, "Loop": self._loop, "Scan": self._scan}[node.op_type](node)
        inputs, marks = list(map(self.value, node.inputs)), list(map(self.marks, node.inputs))
        if node.op_type == "Where" and self._is_fixed(node.inputs[0]):
            return [np.where(inputs[0], *marks[1:])], 0
        site = Site(self._model, node, inputs, marks, outputs, lambda i: self._span(node.inputs[i]))
        return result_marks(site), 0

    def _if(self, node: ir.Node) -> tuple[Sequence[Marks], int]:
        names = ("then_branch", "else_branch")[:: 1 if self.value(node.inputs[0]).item() else -1]
        taken, other = (attribute(node, name) for name in names)
        deciding = union(self.marks(node.inputs[0])) | self._call(taken)
        marks = list(map(self.marks, taken.outputs))
        with suppress(Unsupported):  # The other branch may be for other shapes.
            deciding |= self._call(other)
            marks = [
                _merged(*pair) for pair in zip(marks, map(self.marks, other.outputs), strict=True)
            ]
        return marks, deciding

    def _loop(self, node: ir.Node) -> tuple[Sequence[Marks], int]:
        body, (count, goes_on) = attribute(node, "body"), map(self.value, node.inputs[:2])
        deciding = union([union(self.marks(value)) for value in node.inputs[:2]])
        state = [(self.value(value), self.marks(value)) for value in node.inputs[2:]]
        goes_on = np.array(True) if goes_on is None else goes_on
        steps: list[list[Marks]] = []
        while is_unfinished := goes_on.item() and (count is None or len(steps) < count.item()):
            if len(steps) == _STEPS:
                break
            counters = [(np.array(len(steps), np.int64), UNMARKED), (goes_on, UNMARKED)]
            deciding |= self._call(body, [*counters, *state]) | union(self.marks(body.outputs[0]))
            (goes_on, _), *results = [(self.value(v), self.marks(v)) for v in body.outputs]
            state = results[: len(state)]
            steps.append([marks for _, marks in results[len(state) :]])
        scanned = (np.stack(np.broadcast_arrays(*marks)) for marks in zip(*steps, strict=True))
        scans = [along(marks, [0]) if is_unfinished else marks for marks in scanned]
        if not steps:
            raise Unknown
        return [*(marks for _, marks in state), *scans], deciding

    def _scan(self, node: ir.Node) -> tuple[Sequence[Marks], int]:
        body, count = attribute(node, "body"), attribute(node, "num_scan_inputs")
        state = [(self.value(value), self.marks(value)) for value in node.inputs[:-count]]
        axes = attribute(node, "scan_input_axes", [0] * count)
        slices = [
            (self.value(value).take(0, axis), along(self.marks(value), [axis]).take(0, axis))
            for value, axis in zip(node.inputs[-count:], axes, strict=True)
        ]
        deciding = 0
        for _ in range(_STEPS):
            deciding |= self._call(body, [*state, *slices])
            state = [(self.value(v), self.marks(v)) for v in body.outputs[: len(state)]]
        scanned = body.outputs[len(state) :]
        axes = attribute(node, "scan_output_axes", [0] * len(scanned))
        scans = map(np.expand_dims, map(self.marks, scanned), axes)
        return [*(marks for _, marks in state), *scans], deciding

    def _call(self, graph: ir.Graph, arguments: Iterable[tuple[Data, Marks]] = ()) -> int:
        """Follows a subgraph. Gives the rows that the shapes of its outputs depend on."""
        for value, (data, marks) in zip(graph.inputs, arguments, strict=True):
            self.set(value, data if isinstance(data, list) else np.asarray(data), marks)
        self.follow(graph)
        return union([self._shape_marks.get(value, 0) for value in graph.outputs])

    def _span(self, value: ir.Value | None) -> tuple[Array, Array] | None:
        data, node = self.value(value), value and value.producer()
        if data.dtype.kind != "i":
            return None
        if not self.marks(value).any():
            return data, data
        if node and node.op_type in ("ArgMax", "ArgMin", "TopK") and value is node.outputs[-1]:
            axis = attribute(node, "axis", -1 if node.op_type == "TopK" else 0)
            size = self.value(node.inputs[0]).shape[axis]
            return np.zeros_like(data), np.full_like(data, size - 1)
        if node and node.op_type in _RESHAPING and (span := self._span(node.inputs[0])):
            return span[0].reshape(data.shape), span[1].reshape(data.shape)
        if node and node.op_type == "Add":
            left, right = map(self._span, node.inputs)
            return left and right and (left[0] + right[0], left[1] + right[1])
        return None


def _merged(left: Marks, right: Marks) -> Marks:
    """Of two branches. Where their shapes differ, only what the second one mixes counts."""
    if isinstance(left, list) or isinstance(right, list):
        return left
    if left.ndim == right.ndim:
        with suppress(ValueError):
            return left | right
    return left | np.uint8(union(right[is_mixed(right)]))


def _fitted(marks: Marks, data: Data, everywhere: int) -> Marks:
    """With the rank of `data`, and a size of 1 on each axis along which they do not change."""
    if isinstance(data, list):
        if not isinstance(marks, list) or len(marks) != len(data):
            marks = [either(marks) if isinstance(marks, list) else marks] * len(data)
        return list(map(partial(_fitted, everywhere=everywhere), marks, data))
    marks = np.asarray(marks, np.uint8)
    sizes = zip(marks.shape[::-1], data.shape[::-1], strict=False)
    if not marks.size or marks.ndim > data.ndim or any(a not in (1, b) for a, b in sizes):
        marks = np.array(union(marks), np.uint8)
    marks = marks.reshape((1,) * (data.ndim - marks.ndim) + marks.shape)
    for axis in range(marks.ndim):
        if ((first := marks.take([0], axis)) == marks).all():
            marks = first
    return np.asarray(marks | np.uint8(everywhere))
