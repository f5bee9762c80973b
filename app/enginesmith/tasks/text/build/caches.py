"""Takes the cache out of a decoder, as a task sends each text whole."""

from collections.abc import Collection, Sequence
from pathlib import Path

import onnx_ir as ir

from enginesmith.core.tensors import FREE, TensorSpec, is_float
from enginesmith.doctor.graph import graph_files
from enginesmith.doctor.graph.editing import Editor, Type, type_of
from enginesmith.doctor.graph.outline import Outline
from enginesmith.doctor.graph.shape_inference import tidy


def cache_inputs(outline: Outline, specs: Sequence[TensorSpec]) -> list[str]:
    """Lists the inputs that hold earlier tokens' states, to which the graph appends."""
    return [
        spec.name
        for spec in specs
        if is_float(spec.dtype)
        and len(spec.shape) > 2
        and spec.shape[1:].count(FREE) == 1
        and any(
            node.op == "Concat" or node.op.endswith("Attention")
            for node in outline.consumers.get(spec.name, ())
        )
    ]


def without_caches(path: Path, to: Path, caches: Collection[str], ids: str) -> Path:
    """Writes the graph as it runs with empty caches, and without the outputs that return them."""
    model = graph_files.load(path)
    graph, edit = model.graph, Editor(model)
    tokens = next(value for value in graph.inputs if value.name == ids)
    for cache in [value for value in graph.inputs if value.name in caches]:
        assert cache.shape is not None
        for node, index in list(cache.uses()):
            # Runtimes fuse attention only where nothing is joined to its keys.
            if node.op_type == "Concat" and len(node.inputs) == 2:
                edit.replace(node, [node.inputs[1 - index]])
        edit.after(tokens)
        sizes = edit.ints(*(size if isinstance(size, int) else 0 for size in cache.shape[1:]))
        shape = edit.op("Concat", edit.size(tokens, 0), sizes, axis=0)
        for node, _ in list(cache.uses()):
            if node.op_type == "Shape" and not node.attributes:
                edit.replace(node, [shape])
        edit.after(shape)
        zeros = edit.op("ConstantOfShape", shape)
        zeros.dtype = Type.FLOAT
        ir.convenience.replace_all_uses_with(cache, edit.cast(zeros, type_of(cache)))
        graph.inputs.remove(cache)
    for value in [value for value in graph.outputs if value.shape and len(value.shape) > 3]:
        graph.outputs.remove(value)
    for value in graph.inputs:
        if value.shape and len(value.shape) == 2:  # The mask no longer covers a past.
            value.shape = tokens.shape
    tidy(model)
    return graph_files.save(model, to)
