"""Moves an image input's cast and normalisation into the graph, so that it takes uint8 NHWC."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto, helper, numpy_helper

from enginesmith.core.profiles import Range
from enginesmith.core.signature import ImageInput
from enginesmith.core.tensors import FREE, Array, Shape, TensorSpec
from enginesmith.tasks.pictures.pixels import TO_NCHW, TO_NHWC

T = TypeVar("T")


def pixel_spec(spec: TensorSpec, image: ImageInput) -> TensorSpec:
    order = TO_NHWC if image.layout == "nchw" else range(4)
    names = permuted(spec.dim_names or (None,) * 4, order)
    return replace(spec, datatype="UINT8", shape=permuted(spec.shape, order), dim_names=names)


def permuted(items: Sequence[T], order: Sequence[int]) -> tuple[T, ...]:
    return tuple(items[axis] for axis in order)


def permuted_range(bounds: Range, order: Sequence[int]) -> Range:
    low, best, high = (permuted(shape, order) for shape in (bounds.min, bounds.opt, bounds.max))
    return replace(bounds, min=low, opt=best, max=high)


def take_pixels(model: ModelProto, name: str, shape: Shape, image: ImageInput) -> None:
    """`shape` is that of the pixels. The input keeps its name and its place."""
    graph = model.graph
    declared = next(value for value in graph.input if value.name == name)
    wanted = declared.type.tensor_type.elem_type
    _declare_pixels(declared, shape, image)
    if wanted == TensorProto.UINT8 and image.layout == "nhwc" and image.channels != "bgr":
        return
    users = [node for one in _graphs(graph) for node in one.node if name in node.input]
    # TensorRT takes uint8 only from an input straight into a Cast, so a Cast gets floats.
    if wanted == TensorProto.UINT8 and all(node.op_type in ("Cast", "Shape") for node in users):
        wanted = TensorProto.FLOAT

    chain = _Chain(model, name)
    chain.add("Cast", to=TensorProto.FLOAT)
    if image.channels == "bgr":
        chain.add("Gather", np.array([2, 1, 0], np.int64), axis=3)
    mean, std = (np.reshape(figures, (1, 1, 1, -1)) for figures in (image.mean, image.std))
    if (std != image.scale).any():
        chain.add("Mul", (image.scale / std).astype(np.float32))
    if mean.any():
        chain.add("Sub", (mean / std).astype(np.float32))
    if image.layout == "nchw":
        chain.add("Transpose", perm=TO_NCHW)
    if wanted != TensorProto.FLOAT:
        chain.add("Cast", to=wanted)

    for node in users:
        node.input[:] = [chain.end if one == name else one for one in node.input]
    for value in graph.value_info:
        if value.name == name:
            value.CopyFrom(declared)


def _declare_pixels(declared: ValueInfoProto, shape: Shape, image: ImageInput) -> None:
    tensor = declared.type.tensor_type
    names = [dim.dim_param or None for dim in tensor.shape.dim]
    ordered = permuted(names, TO_NHWC) if image.layout == "nchw" else names
    sizes = [name if size == FREE else size for size, name in zip(shape, ordered, strict=True)]
    declared.type.CopyFrom(helper.make_tensor_type_proto(TensorProto.UINT8, sizes))


class _Chain:
    """Nodes at the start of a graph, each fed by the one before."""

    def __init__(self, model: ModelProto, start: str) -> None:
        self._model = model
        self._length = 0
        self.end = start
        taken = {name for one in _graphs(model.graph) for node in one.node for name in node.output}
        self._prefix = f"{start}/image"
        while any(name.startswith(self._prefix) for name in taken):
            self._prefix += "_"

    def add(self, op: str, operand: Array | None = None, **attributes: object) -> None:
        graph, name = self._model.graph, f"{self._prefix}/{self._length}_{op}"
        node = helper.make_node(op, [self.end], [f"{name}_output"], name)
        node.attribute.extend(helper.make_attribute(*item) for item in attributes.items())
        if operand is not None:
            weight = numpy_helper.from_array(operand, f"{name}_operand")
            graph.initializer.append(weight)
            node.input.append(weight.name)
            if self._model.ir_version < 4:  # Such a file lists its weights among the inputs.
                listed = helper.make_tensor_value_info(weight.name, weight.data_type, operand.shape)
                graph.input.append(listed)
        graph.node.insert(self._length, node)
        self._length += 1
        self.end = node.output[0]


def _graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        for inner in [attribute.g] if attribute.HasField("g") else attribute.graphs:
            yield from _graphs(inner)
