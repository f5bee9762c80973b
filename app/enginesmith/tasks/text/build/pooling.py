"""Ends a graph in one vector for each text, so that hidden states never leave the GPU."""

from pathlib import Path

import onnx_ir as ir

from enginesmith.doctor.graph import graph_files
from enginesmith.doctor.graph.editing import Editor, Type, values_of
from enginesmith.doctor.graph.shape_inference import tidy
from enginesmith.doctor.repairs.repair import STAYS_IN_FP32
from enginesmith.tasks.text.options import Pooling
from enginesmith.tasks.text.spec import EMBEDDING, NORM, POOLING_MASK

# PyTorch's, so that a vector of zeros stays one.
_SMALLEST_NORM = 1e-12
# Float32 counts exactly up to it.
_BEYOND_ANY_LENGTH = 2**24


def with_embedding(
    path: Path,
    to: Path,
    source: str,
    mask: str | None,
    pooling: Pooling | None,
    normalize: bool,
    cut: int | None = None,
) -> Path:
    """Adds the embedding to the graph.

    `source` is [batch, tokens, width] or, with no `pooling`, [batch, width]. With `cut`, only that
    many values of each finished vector are kept.
    """
    model = graph_files.load(path)
    graph, edit = model.graph, Editor(model)
    states = next(value for value in graph.outputs if value.name == source)
    kept = next((value for value in graph.inputs if value.name == mask), None)
    batch, width = (states.shape[0], states.shape[-1]) if states.shape else (None, None)
    for value in list(values_of(model)):
        if value.name in (EMBEDDING, NORM):
            _rename(graph, value, edit.name(f"{value.name}/uploaded"))

    uploaded = set(graph)
    edit.after(states)
    vectors = edit.op("Cast", states, to=int(Type.FLOAT))
    if pooling:
        vectors = _pooled(edit, vectors, kept, pooling)
    outputs = {EMBEDDING: (vectors, width)}
    if normalize:
        squares = edit.along("ReduceSum", edit.op("Mul", vectors, vectors), [1], keepdims=1)
        norm = edit.op("Max", edit.op("Sqrt", squares), edit.const([_SMALLEST_NORM], Type.FLOAT))
        outputs = {EMBEDDING: (edit.op("Div", vectors, norm), width), NORM: (norm, 1)}
    if cut:
        kept_width = min(cut, width) if isinstance(width, int) else None
        outputs[EMBEDDING] = (edit.slice(outputs[EMBEDDING][0], 1, 0, cut), kept_width)
    for node in set(graph) - uploaded:  # A sum over hundreds of tokens can overflow fp16.
        node.metadata_props[STAYS_IN_FP32] = "yes"

    graph.outputs.clear()
    for name, (value, size) in outputs.items():
        value.name, value.dtype, value.shape = name, Type.FLOAT, ir.Shape([batch, size])
        graph.outputs.append(value)
    tidy(model)
    return graph_files.save(model, to)


def _rename(graph: ir.Graph, value: ir.Value, name: str) -> None:
    is_weight = value.name in graph.initializers
    if is_weight:
        del graph.initializers[str(value.name)]
    value.name = name
    if is_weight:
        graph.register_initializer(value)


def _pooled(edit: Editor, states: ir.Value, mask: ir.Value | None, pooling: Pooling) -> ir.Value:
    hides_prompt = mask is not None and mask.name == POOLING_MASK
    if (pooling == "cls" and not hides_prompt) or (pooling == "last" and mask is None):
        ends = (0, 1) if pooling == "cls" else (-1,)
        return edit.along("Squeeze", edit.slice(states, 1, *ends), [1])
    if mask is None:
        return edit.along("ReduceMean", states, [1], keepdims=0)
    weights = edit.along("Unsqueeze", edit.op("Cast", mask, to=int(Type.FLOAT)), [2])
    if pooling != "mean":
        # The first or last token that is kept, on whichever side the padding is.
        counts = edit.op("Cast", edit.positions(states, 1), to=int(Type.FLOAT))
        counts = edit.op("Add", edit.reshape(counts, 1, -1, 1), edit.const([1], Type.FLOAT))
        if pooling == "cls":
            counts = edit.op("Sub", edit.const([_BEYOND_ANY_LENGTH], Type.FLOAT), counts)
        places = edit.op("Mul", weights, counts)
        behind = edit.op("Sub", edit.along("ReduceMax", places, [1], keepdims=1), places)
        is_end = edit.op("Relu", edit.op("Sub", edit.const([1], Type.FLOAT), behind))
        weights = edit.op("Mul", weights, is_end)
    total = edit.along("ReduceSum", edit.op("Mul", states, weights), [1], keepdims=0)
    count = edit.along("ReduceSum", weights, [1], keepdims=0)
    return edit.op("Div", total, edit.op("Max", count, edit.const([1], Type.FLOAT)))
