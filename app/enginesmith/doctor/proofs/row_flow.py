"""Finds whether an answer can depend on other rows, on the batch's size, or on a padded length.

No list of test values can show that: `isinf(x).any() ? 0 : x` passes nearly all of them. So the
graph is run for its shapes, and every element is marked with what it is computed from.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from enginesmith.backends.messages import without_noise
from enginesmith.core.tensors import Array, Arrays, Shape
from enginesmith.doctor.graph import graph_files
from enginesmith.doctor.graph.editing import Unsupported, label, nodes_of, type_of
from enginesmith.doctor.graph.shape_inference import infer, tidy
from enginesmith.doctor.proofs.flow import Flow
from enginesmith.doctor.proofs.row_marks import ROW_CODES, ROWS, SIZE, UNMARKED, laid, union
from enginesmith.doctor.proofs.size_records import SizeRecords
from enginesmith.doctor.proofs.size_rules import FollowedSize
from enginesmith.doctor.repairs import masks

MOST_ROWS = len(ROW_CODES)
# Values up to this size for each row are kept, as they may be the parts of an index.
_KEPT_ELEMENTS = 2048


class Tracer:
    """Traces one graph, whose inputs have their rows on `batch_axes`."""

    def __init__(self, path: Path, batch_axes: Mapping[str, int]) -> None:
        self._batch_axes = batch_axes
        self._model = model = graph_files.load(path)
        if model.functions:
            InlinePass()(model)
        if any(node.op_type == "NonZero" for node in nodes_of(model)):
            # y[mask] = ... lists places across the whole batch, and yet moves nothing between rows.
            infer(model)
            masks.as_where(model, ["NonZero"])
            tidy(model)

    def batch_dependence(
        self, batches: Sequence[Arrays], output_axes: Mapping[str, int]
    ) -> str | None:
        """Says how a row's answer can depend on the rest of its batch, or returns None.

        The batches grow, up to MOST_ROWS. Given only one, this does not follow the batch's size.
        """
        records = SizeRecords()
        for inputs in batches:
            rows, size = self._rows_of(inputs), None
            if rows == 1:  # This run only shows which shapes vary, and the model need not take it.
                with suppress(Unsupported):
                    self._follow(inputs, records, None)
                continue
            if inputs is batches[-1] and len(batches) > 1:
                size = FollowedSize(rows, True, records)
            try:
                flow = self._follow(inputs, records, size)
            except Unsupported as error:
                return _unfollowed("rows", error)
            for value in self._outputs(output_axes):
                subject, marks = f"a row of output '{value.name}' can depend on", flow.marks(value)
                if union(marks) & SIZE:
                    where = _where(flow.sized_at.get(value))
                    return f"{subject} the size of the batch or on its place in it{where}"
                own = _own_rows(flow.value(value).shape, output_axes[str(value.name)])
                if (marks & ROWS & ~own).any():
                    return f"{subject} the other rows{_where(flow.mixed_at.get(value))}"
        return None

    def length_dependence(
        self, by_length: Mapping[int, Arrays], outputs: Collection[str]
    ) -> str | None:
        """Says how an answer can depend on the length that it is padded to, or returns None."""
        records = SizeRecords()
        *shorter, longest = sorted(by_length)
        try:
            for length in shorter:
                self._follow(by_length[length], records, None)
            flow = self._follow(by_length[longest], records, FollowedSize(longest, False, records))
        except Unsupported as error:
            return _unfollowed("length", error)
        for value in self._outputs(outputs):
            if union(flow.marks(value)) & SIZE:
                where = _where(flow.sized_at.get(value))
                return f"output '{value.name}' can depend on the padded length{where}"
        return None

    def _rows_of(self, inputs: Arrays) -> int:
        return max(int(inputs[name].shape[axis]) for name, axis in self._batch_axes.items())

    def _outputs(self, names: Collection[str]) -> list[ir.Value]:
        return [value for value in self._model.graph.outputs if value.name in names]

    def _follow(self, inputs: Arrays, records: SizeRecords, size: FollowedSize | None) -> Flow:
        flow = Flow(self._model, self._rows_of(inputs) * _KEPT_ELEMENTS, records, size)
        for value in self._model.graph.inputs:
            array = inputs[str(value.name)].astype(type_of(value).numpy())
            axis = self._batch_axes.get(str(value.name))
            flow.give(value, array, UNMARKED if axis is None else _own_rows(array.shape, axis))
        flow.follow(self._model.graph)
        return flow


def _own_rows(shape: Shape, axis: int) -> Array:
    return laid(ROW_CODES[: shape[axis]], axis, len(shape))


def _where(node: ir.Node | None) -> str:
    return f", from node '{label(node)}' ({node.op_type}) on" if node else ""


def _unfollowed(what: str, error: Unsupported) -> str:
    return f"its {what} cannot be followed through the graph ({without_noise(str(error))})"
