"""A batch size that is baked into the graph, whether or not the inputs declare it free."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from enginesmith.doctor.graph.editing import Unsupported, constant, nodes_of, type_of
from enginesmith.doctor.graph.evaluation import Evaluation
from enginesmith.doctor.profiles.fixed_batch import BATCH
from enginesmith.doctor.repairs.batch.rows import Layout, Rows
from enginesmith.doctor.repairs.batch.walk import mend_graph
from enginesmith.doctor.repairs.repair import Blamed, Place, Repair

# For free axes other than the batch. The graph decides which of them it can run.
_TRIED_SIZES = (32, 224, 8)
_MOST_ELEMENTS = 2**26
_MOST_GUESSES = 8


def free(model: ir.Model, blamed: Blamed) -> list[Place]:
    inputs = [value for value in model.graph.inputs if value.shape]
    fixed = [_first(value) for value in sorted(inputs, key=lambda one: -len(one.shape or ()))]
    if not inputs:
        raise Unsupported("no input has an axis that could be the batch")
    if fixed[0] is None:
        return []
    batched = [value for value in inputs if _first(value) in (fixed[0], None)]
    places = _mend(model, batched, [fixed[0]], BATCH)
    for value in batched:
        value.shape = _with_axis(value.shape, 0, BATCH)
    return [Place(str(value.name)) for value in batched] + places


def unbake(model: ir.Model, blamed: Blamed) -> list[Place]:
    batched = [value for value in model.graph.inputs if value.shape and _first(value) is None]
    if not batched:
        return []
    assert batched[0].shape is not None
    name = getattr(batched[0].shape[0], "value", None)
    return _mend(model, batched, _likely_sizes(model), name or BATCH)


def _first(value: ir.Value) -> int | None:
    size = value.shape[0] if value.shape else None
    return size if isinstance(size, int) and size > 0 else None


def _likely_sizes(model: ir.Model) -> list[int]:
    """Guesses the export's batch size, which is not recorded, but leads most stored shapes."""
    shapes = (constant(value) for node in nodes_of(model) for value in node.inputs[1:])
    leading = Counter(
        int(shape[0])
        for shape in shapes
        if shape is not None and shape.ndim == 1 and shape.size > 1 and shape.dtype == np.int64
    )
    common = [size for size, _ in leading.most_common() if 0 < size <= 256]
    return list(dict.fromkeys([1, *common[:4], 2, 4, 8, 16]))[:_MOST_GUESSES]


def _mend(
    model: ir.Model, batched: Sequence[ir.Value], sizes: Sequence[int], name: str
) -> list[Place]:
    old_size, other, fill = _working_inputs(model, batched, sizes)
    old = _evaluation(model, batched, old_size, other, fill)
    new = _evaluation(model, batched, 2 if old_size == 3 else 3, other, fill)
    rows = Rows(model, old, new, batched[0])
    rows.layouts |= dict.fromkeys(batched, Layout(0))
    places = mend_graph(rows, model.graph)
    for output in list(model.graph.outputs):
        if output not in rows.layouts and np.shape(old[output])[:1] == (old_size,):
            if rows.follows_batch(output):
                raise Unsupported(f"output '{output.name}' does not grow with the batch")
            rows.editor.after(output)
            repeated = rows.repeat(output, Layout(0))
            repeated.type, repeated.shape = output.type, output.shape
            output.name, repeated.name = rows.editor.name(f"{output.name}/row"), output.name
            model.graph.outputs[model.graph.outputs.index(output)] = repeated
            places.append(Place(str(repeated.name)))
            old.known[repeated], output = old[output], repeated
        if (layout := rows.layouts.get(output)) and output.shape:
            shape = rows.shape(output)
            label = name if shape[layout.axis] == old_size else None
            declared = output.shape if len(output.shape) == len(shape) else None
            output.shape = _with_axis(declared, layout.axis, label)
    return places


def _with_axis(shape: ir.Shape | None, axis: int, name: str | None) -> ir.Shape | None:
    return shape and ir.Shape([name if at == axis else size for at, size in enumerate(shape)])


def _working_inputs(
    model: ir.Model, batched: Sequence[ir.Value], sizes: Sequence[int]
) -> tuple[int, int, int]:
    """Finds a batch size, a size for other free axes and a value for integers that the graph
    runs."""
    inputs = model.graph.inputs
    axes = [size for value in inputs for size in (value.shape or ())[value in batched :]]
    others = _TRIED_SIZES if any(not isinstance(size, int) or size < 0 for size in axes) else (1,)
    fills = (1, 0) if any(type_of(value).is_integer() for value in inputs) else (1,)
    reason = "no output has the batch as an axis"
    for experiment in ((size, other, fill) for fill in fills for other in others for size in sizes):
        try:
            values = _evaluation(model, batched, *experiment)
            if any(experiment[0] in shape for shape in values.output_shapes()) or len(sizes) == 1:
                return experiment
        except Unsupported as error:
            reason = str(error)
    raise Unsupported(reason)


def _evaluation(
    model: ir.Model, batched: Sequence[ir.Value], batch: int, other: int, fill: int
) -> Evaluation:
    random = np.random.default_rng(0)
    given = {}
    for value in model.graph.inputs:
        shape = [
            size if isinstance(size, int) and size >= 0 else other for size in value.shape or ()
        ]
        if value in batched:
            shape[0] = batch
        if math.prod(shape) > _MOST_ELEMENTS:
            raise Unsupported(f"input '{value.name}' is too large to try out")
        dtype = type_of(value)
        data = (
            random.random(shape, np.float32) if dtype.is_floating_point() else np.full(shape, fill)
        )
        given[value] = np.asarray(data).astype(dtype.numpy())
    return Evaluation(model, given)


_FIX = (
    "Export with a free batch: torch.onnx.export(..., dynamic_shapes=({0: 'batch'},)), from an "
    "example of 2 or more rows, and write x.reshape(x.shape[0], ...) in place of a number."
)
FREE = Repair(
    "batch_freed",
    free,
    "The model was exported for one batch size. It now takes any, after changes to {places}.",
    _FIX,
    frees_batch=True,
)
UNBAKE = Repair(
    "batch_unbaked",
    unbake,
    "The inputs have a free batch, but the export's own batch size was baked into {places}. "
    "These now follow the input.",
    _FIX,
    frees_batch=True,
)
