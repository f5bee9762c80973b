"""Where the batch lies in each tensor, seen by running the graph at two batch sizes."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from enginesmith.core.tensors import Shape
from enginesmith.doctor.graph.editing import Editor, Unsupported, constant
from enginesmith.doctor.graph.evaluation import Evaluation


@dataclass(frozen=True)
class Layout:
    """The axis holds outer * batch * inner entries, as when it merges batch and heads."""

    axis: int
    inner: int = 1


class Rows:
    """`old` runs at the batch size that the graph was made for, and `new` at another."""

    def __init__(self, model: ir.Model, old: Evaluation, new: Evaluation, first: ir.Value) -> None:
        self.editor = Editor(model)
        self.old, self.new = old, new
        self.old_size: int = len(old[first])
        self.new_size: int = len(new[first])
        self.layouts: dict[ir.Value | None, Layout] = {}
        self.editor.after(first)
        # The batch size at run time, as a tensor of one element.
        self.batch = self.editor.size(first, 0)

    def shape(self, value: ir.Value) -> Shape:
        return tuple(self.old[value].shape)

    def follows_batch(self, value: ir.Value) -> bool:
        """Whether a small tensor, such as a shape, is already computed from the batch size."""
        return not np.array_equal(self.old[value], self.new[value])

    def observe(self, value: ir.Value, source: ir.Value | None, reshaped: bool) -> None:
        """Record the layout of `value`, which was computed from the batched `source`."""
        old, new = self.old[value], self.new[value]
        if isinstance(old, list) or old.shape == new.shape:
            return
        if old.ndim != new.ndim:
            raise Unsupported(f"the rank of '{value.name}' depends on the batch size")
        axis = next(axis for axis in range(old.ndim) if old.shape[axis] != new.shape[axis])
        per_row = max(old.shape[axis] // self.old_size, 1)
        inner = per_row
        if source is not None and reshaped:
            inner = self.stride(source) // max(math.prod(old.shape[axis + 1 :]), 1)
        elif source is not None:
            inner = self.layouts[source].inner
        self.layouts[value] = Layout(axis, inner if inner and per_row % inner == 0 else per_row)

    def stride(self, value: ir.Value) -> int:
        """How many elements lie between one row's data and the next row's."""
        layout = self.layouts[value]
        return layout.inner * math.prod(self.shape(value)[layout.axis + 1 :])

    def scale_entry(self, node: ir.Node, index: int, entry: int) -> None:
        """Make one entry of the shape that `node` takes as input `index` grow with the batch."""
        edit, shape = self.editor, node.inputs[index]
        assert shape is not None
        if (stored := constant(shape)) is not None:
            per_row = int(stored[entry]) // self.old_size
            size = self.batch if per_row == 1 else edit.op("Mul", self.batch, edit.ints(per_row))
            before, after = stored[:entry].tolist(), stored[entry + 1 :].tolist()
            parts = [edit.ints(*before)] * bool(before) + [size] + [edit.ints(*after)] * bool(after)
        else:
            old = edit.slice(shape, 0, entry, entry + 1)
            size = edit.op("Mul", edit.op("Div", old, edit.ints(self.old_size)), self.batch)
            parts = [edit.slice(shape, 0, 0, entry)] if entry else []
            parts.append(size)
            if entry + 1 < len(self.old[shape]):
                parts.append(edit.slice(shape, 0, entry + 1))
        node.replace_input_with(index, edit.op("Concat", *parts, axis=0))

    def repeat(self, value: ir.Value, layout: Layout) -> ir.Value:
        """A tensor made for the old batch size, with its first row in the place of every row."""
        edit, shape, axis = self.editor, self.shape(value), layout.axis
        if shape[axis] == self.old_size:
            result = self._spread(value, axis, len(shape))
        else:
            outer = shape[axis] // (self.old_size * layout.inner)
            sizes = edit.op("Shape", value)
            ends = edit.slice(sizes, 0, 0, axis), edit.slice(sizes, 0, axis + 1)

            def with_axis(tensor: ir.Value, *middle: int) -> ir.Value:
                target = edit.op("Concat", ends[0], edit.ints(*middle), ends[1], axis=0)
                return edit.op("Reshape", tensor, target)

            split = with_axis(value, outer, self.old_size, layout.inner)
            result = with_axis(self._spread(split, axis + 1, len(shape) + 2), -1)
        self.layouts[result] = layout
        return result

    def first_row(self, value: ir.Value, axis: int) -> ir.Value:
        return value if self.old_size == 1 else self.editor.slice(value, axis, 0, 1)

    def _spread(self, value: ir.Value, axis: int, rank: int) -> ir.Value:
        edit, ones = self.editor, [1] * (rank - axis - 1)
        target = edit.op("Concat", self.batch, edit.ints(*ones), axis=0) if ones else self.batch
        return edit.op("Expand", self.first_row(value, axis), target)
