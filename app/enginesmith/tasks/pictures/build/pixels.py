"""Moves an image input's cast and normalisation into the graph, so that it takes uint8 NHWC."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from enginesmith.core.profiles import Range
from enginesmith.core.signature import ImageInput
from enginesmith.core.tensors import FREE, Array, Shape, TensorSpec
from enginesmith.doctor.graph.editing import Editor, Type, type_of, values_of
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


def take_pixels(model: ir.Model, name: str, shape: Shape, image: ImageInput) -> None:
    """Makes an input take pixels of `shape`. It keeps its name and its place."""
    pixels = next(value for value in model.graph.inputs if value.name == name)
    wanted, uses = type_of(pixels), list(pixels.uses())
    _declare_pixels(pixels, shape, image)
    if wanted == Type.UINT8:
        if image.layout == "nhwc" and image.channels != "bgr":
            return
        # TensorRT takes uint8 only from an input straight into a Cast, so a Cast gets floats.
        if all(use.node.op_type in ("Cast", "Shape") for use in uses):
            wanted = Type.FLOAT

    edit, end, prefix = Editor(model), pixels, f"{name}/image"
    while any((value.name or "").startswith(prefix) for value in values_of(model)):
        prefix += "_"
    edit.after(pixels)
    for number, (op, operand, attributes) in enumerate(_steps(image, wanted)):
        # A stored engine finds its weights by these names when it is refitted.
        stem = f"{prefix}/{number}_{op}"
        weights = [] if operand is None else [edit.const(operand, name=f"{stem}_operand")]
        (end,) = edit.insert(ir.node(op, [end, *weights], attributes), stem).outputs
    for user, index in uses:
        user.replace_input_with(index, end)


def _steps(image: ImageInput, wanted: Type) -> Iterator[tuple[str, Array | None, dict[str, Any]]]:
    """Yields each node's operator, its constant operand and its attributes."""
    yield "Cast", None, {"to": int(Type.FLOAT)}
    if image.channels == "bgr":
        yield "Gather", np.array([2, 1, 0], np.int64), {"axis": 3}
    mean, std = (np.reshape(figures, (1, 1, 1, -1)) for figures in (image.mean, image.std))
    if (std != image.scale).any():
        yield "Mul", (image.scale / std).astype(np.float32), {}
    if mean.any():
        yield "Sub", (mean / std).astype(np.float32), {}
    if image.layout == "nchw":
        yield "Transpose", None, {"perm": TO_NCHW}
    if wanted != Type.FLOAT:
        yield "Cast", None, {"to": int(wanted)}


def _declare_pixels(pixels: ir.Value, shape: Shape, image: ImageInput) -> None:
    names = [getattr(dim, "value", None) for dim in pixels.shape or ()]
    ordered = permuted(names, TO_NHWC) if image.layout == "nchw" else names
    sizes = [name if size == FREE else size for size, name in zip(shape, ordered, strict=True)]
    pixels.dtype, pixels.shape = Type.UINT8, ir.Shape(sizes)
