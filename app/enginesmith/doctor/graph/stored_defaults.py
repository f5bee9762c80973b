"""Inputs that have an initializer: which are defaults, and which are only listed weights."""

import math
from collections.abc import Collection
from pathlib import Path

import onnx
from onnx import ModelProto

from enginesmith.core.tensors import Arrays, fits
from enginesmith.doctor.diagnosis.boundary import DATATYPE_OF
from enginesmith.doctor.graph.outline import Outline, shape_of

MAX_DEFAULT_VALUES = 2**16
# Before it, every initializer had to be listed as an input.
_FIRST_IR_VERSION = 4
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "LSTM", "GRU", "RNN")


def default_names(outline: Outline) -> list[str]:
    """None, if the exporter listed its weights: a default cannot be told from those."""
    graph = outline.model.graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    listed = {value.name: value.type for value in graph.input if value.name in stored}
    if (
        outline.model.ir_version < _FIRST_IR_VERSION
        or sum(math.prod(stored[name].dims) for name in listed) > MAX_DEFAULT_VALUES
        or any(node.op in _LAYERS and node.input(1) in listed for node in outline.nodes)
    ):
        return []
    return [
        name
        for name, kind in listed.items()
        if kind.tensor_type.elem_type == stored[name].data_type in DATATYPE_OF
        and ((shape := shape_of(kind)) is None or fits(tuple(stored[name].dims), shape))
    ]


def take_defaults(model: ModelProto, names: Collection[str], folder: Path) -> Arrays:
    """Removes their initializers, which leaves plain inputs. External data is in `folder`."""
    graph, defaults = model.graph, {}
    for index, tensor in reversed(list(enumerate(graph.initializer))):
        if tensor.name in names:
            defaults[tensor.name] = onnx.numpy_helper.to_array(tensor, str(folder))
            del graph.initializer[index]
    for value in graph.input:
        if value.name in defaults and shape_of(value.type) is None:
            array, kind = defaults[value.name], value.type.tensor_type.elem_type
            value.type.CopyFrom(onnx.helper.make_tensor_type_proto(kind, array.shape))
    return defaults


def fix_own_sizes(model: ModelProto, defaults: Arrays, stated: Collection[str]) -> None:
    """A free axis that only a default has gets its size, so that every profile takes it.

    Not one of size 0 or 1, which stands for any number of rows or steps, nor one whose input or
    name is in `stated`.
    """
    dims = [(v.name, dim) for v in model.graph.input for dim in v.type.tensor_type.shape.dim]
    shared = {dim.dim_param for name, dim in dims if name not in defaults} - {""}
    for value in model.graph.input:
        if value.name in defaults and value.name not in stated:
            own = value.type.tensor_type.shape.dim
            for dim, size in zip(own, defaults[value.name].shape, strict=False):
                if size > 1 and dim.dim_param not in (*shared, *stated):
                    dim.dim_value = size
