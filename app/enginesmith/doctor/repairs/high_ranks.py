"""Holds each tensor of more than 8 axes flat, and shows it to an operator with axes merged."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from enginesmith.doctor.graph.editing import (
    Editor,
    Unsupported,
    attribute,
    nodes_of,
    optional,
    rank_of,
    required,
    required_constant,
)
from enginesmith.doctor.graph.operators import ELEMENTWISE
from enginesmith.doctor.repairs.constants import fold
from enginesmith.doctor.repairs.repair import Blamed, Place, Repair

MOST_AXES = 8
_Groups = Sequence[Sequence[int]]


@dataclass(frozen=True)
class _Tensor:
    # The elements in their order, in any shape of few axes.
    data: ir.Value
    shape: ir.Value


def merge_axes(model: ir.Model, blamed: Blamed) -> list[Place]:
    if any(map(_is_high, (*model.graph.inputs, *model.graph.outputs))):
        return []
    if "Reshape" in blamed:
        fold(model, ())  # A rank may show only once the sizes are stored.
    merger = _Merger(Editor(model))
    nodes = [node for node in nodes_of(model) if any(map(_is_high, (*node.inputs, *node.outputs)))]
    places = [Place.of(node) for node in nodes]
    try:
        for node in nodes:
            merger.rewrite(node)
    except Unsupported:
        return []
    return places


def _is_high(value: ir.Value | None) -> bool:
    return value is not None and value.shape is not None and len(value.shape) > MOST_AXES


def _runs(keys: Sequence[object]) -> list[list[int]]:
    return [list(run) for _, run in itertools.groupby(range(len(keys)), keys.__getitem__)]


class _Merger:
    def __init__(self, edit: Editor) -> None:
        self._edit = edit
        self._high: dict[ir.Value, _Tensor] = {}

    def rewrite(self, node: ir.Node) -> None:
        edit, op = self._edit, node.op_type
        edit.before(node)
        if op == "Constant":
            return
        if op == "Shape":
            shape = self._tensor(required(node, 0)).shape
            start, end = attribute(node, "start", 0), attribute(node, "end", 2**31 - 1)
            edit.replace(node, [edit.slice(shape, 0, start, end)])
            return
        if op in ELEMENTWISE or op == "Expand":
            result = self._broadcast(node)
        elif op.startswith("Reduce"):
            result = self._reduce(node)
        elif op in ("Reshape", "Transpose", "Squeeze", "Unsqueeze"):
            result = getattr(self, f"_{op.lower()}")(node, self._tensor(required(node, 0)))
        else:
            raise Unsupported("its axes cannot be merged")
        if _is_high(node.outputs[0]):
            self._high[node.outputs[0]] = result
        else:
            edit.replace(node, [edit.op("Reshape", result.data, result.shape)])

    def _tensor(self, value: ir.Value) -> _Tensor:
        if not _is_high(value):
            return _Tensor(value, self._edit.op("Shape", value))
        if value in self._high:
            return self._high[value]
        stored = required_constant(value)
        return _Tensor(self._edit.const(stored.ravel()), self._edit.ints(*stored.shape))

    def _pick(self, shape: ir.Value, axes: Sequence[int]) -> ir.Value:
        """Returns the sizes of `axes`, where -1 stands for a new axis of size 1."""
        edit = self._edit
        sizes = edit.op("Concat", edit.ints(1), shape, axis=0)
        return edit.op("Gather", sizes, edit.ints(*(axis + 1 for axis in axes)))

    def _merged_shape(self, shape: ir.Value, groups: _Groups) -> ir.Value:
        if len(groups) > MOST_AXES:
            raise Unsupported("too few of its axes can be merged")
        sizes = [self._edit.op("ReduceProd", self._pick(shape, group)) for group in groups]
        return self._edit.op("Concat", *sizes, axis=0)

    def _view(self, tensor: _Tensor, groups: _Groups) -> ir.Value:
        return self._edit.op("Reshape", tensor.data, self._merged_shape(tensor.shape, groups))

    def _reshape(self, node: ir.Node, tensor: _Tensor) -> _Tensor:
        edit, shape, rank = self._edit, required(node, 1), rank_of(required(node, 0))
        if not attribute(node, "allowzero"):
            axes = [axis if axis < rank else -1 for axis in range(rank_of(node.outputs[0]))]
            is_copied = edit.op("Equal", shape, edit.ints(0))
            shape = edit.op("Where", is_copied, self._pick(tensor.shape, axes), shape)
        if _is_high(node.outputs[0]):
            is_free = edit.op("Equal", shape, edit.ints(-1))
            known = edit.op("ReduceProd", edit.op("Where", is_free, edit.ints(1), shape))
            rest = edit.op("Div", edit.op("ReduceProd", tensor.shape), known)
            shape = edit.op("Where", is_free, rest, shape)
        return _Tensor(tensor.data, shape)

    def _unsqueeze(self, node: ir.Node, tensor: _Tensor) -> _Tensor:
        rank, old = rank_of(node.outputs[0]), itertools.count()
        new = _axes(node, rank)
        axes = [-1 if axis in new else next(old) for axis in range(rank)]
        return _Tensor(tensor.data, self._pick(tensor.shape, axes))

    def _squeeze(self, node: ir.Node, tensor: _Tensor) -> _Tensor:
        rank = rank_of(required(node, 0))
        axes = [axis for axis in range(rank) if axis not in _axes(node, rank)]
        return _Tensor(tensor.data, self._pick(tensor.shape, axes))

    def _transpose(self, node: ir.Node, tensor: _Tensor) -> _Tensor:
        """Rewrites a Transpose at a lower rank.

        Axes that stay neighbours move as one. If that leaves too many, it takes more passes.
        """
        rank = rank_of(required(node, 0))
        order, wanted = list(range(rank)), list(attribute(node, "perm", range(rank)[::-1]))
        while order != wanted:
            for placed in range(rank, 0, -1):
                goal = wanted[:placed] + [axis for axis in order if axis not in wanted[:placed]]
                groups = _runs([goal.index(axis) - index for index, axis in enumerate(order)])
                if len(groups) <= MOST_AXES:
                    break
            perm = np.argsort([goal.index(order[group[0]]) for group in groups]).tolist()
            data = self._edit.op("Transpose", self._view(tensor, groups), perm=perm)
            tensor = _Tensor(data, self._pick(tensor.shape, [order.index(axis) for axis in goal]))
            order = goal
        return tensor

    def _reduce(self, node: ir.Node) -> _Tensor:
        tensor, rank = self._tensor(required(node, 0)), rank_of(required(node, 0))
        axes = _axes(node, rank)
        groups = _runs([axis in axes for axis in range(rank)])
        merged = [index for index, group in enumerate(groups) if group[0] in axes]
        data = self._edit.along(node.op_type, self._view(tensor, groups), merged)
        kept = [-1 if axis in axes else axis for axis in range(rank)]
        kept = kept if attribute(node, "keepdims", 1) else [axis for axis in kept if axis >= 0]
        return _Tensor(data, self._pick(tensor.shape, kept))

    def _broadcast(self, node: ir.Node) -> _Tensor:
        """Rewrites a broadcast at a lower rank.

        Neighbouring axes merge if each operand has both, or broadcasts along both.
        """
        edit, output = self._edit, node.outputs[0]
        rank, is_expand = rank_of(output), node.op_type == "Expand"
        operands = [one for one in node.inputs[: 1 if is_expand else None] if one and rank_of(one)]
        tensors, ones = {}, []
        for value in operands:
            axes = [max(axis, -1) for axis in range(rank_of(value) - rank, rank_of(value))]
            tensor = self._tensor(value)
            tensors[value] = _Tensor(tensor.data, self._pick(tensor.shape, axes))
            ones.append([axis < 0 or (value.shape or ())[axis] == 1 for axis in axes])
        shape = required(node, 1) if is_expand else edit.ints(*[1] * rank)
        for tensor in tensors.values():
            shape = edit.op("Where", edit.op("Equal", shape, edit.ints(1)), tensor.shape, shape)
        groups = _runs(list(zip(*ones, strict=True)) or [()] * rank)
        inputs = [
            self._view(tensors[one], groups) if one and one in tensors else one
            for one in node.inputs
        ]
        if is_expand:
            inputs[1] = self._merged_shape(shape, groups)
        return _Tensor(edit.op(node.op_type, *inputs, **node.attributes), shape)


def _axes(node: ir.Node, rank: int) -> list[int]:
    axes = attribute(node, "axes") or required_constant(optional(node, 1)).ravel()
    return [int(axis) % rank for axis in axes]


REPAIR = Repair(
    "axes_merged",
    merge_axes,
    f"TensorRT's tensors have at most {MOST_AXES} axes, so {{places}} now work with "
    "neighbouring axes merged.",
    f"Reshape to {MOST_AXES} axes or fewer: leave out those of size 1, and join those that stay "
    "side by side.",
)
