"""Runs a request at a warm shape, as a GPU runner would, in a process that has no runner."""

import math

import numpy as np

from enginesmith.backends import ladder
from enginesmith.backends.interface import Engine, RunShape
from enginesmith.core.signature import Padding, Signature
from enginesmith.core.tensors import Arrays, Shape
from enginesmith.verification.cases import taken_rows


def run_padded(engine: Engine, signature: Signature, inputs: Arrays, profile: int) -> Arrays:
    """Pads the inputs to the nearest warm shape, and cuts the outputs back.

    A GPU has other kernels for other shapes, so a run at the request's own would check an answer
    that no client gets.
    """
    shapes, padding = tuple(inputs[spec.name].shape for spec in signature.inputs), signature.padding
    if not (engine.is_on_gpu and padding):
        return engine.run(inputs, profile)
    if (warm := _nearest_warm_shape(signature, padding, shapes, profile)) is None:
        return engine.run(inputs, profile)
    rows, length = ladder.rows_of(signature, shapes), ladder.length_of(signature, shapes)
    padded = taken_rows(signature.inputs, inputs, ladder.rows_of(signature, warm.shapes))
    for name, axis in padding.input_axes.items():
        widths = [(0, 0)] * padded[name].ndim
        widths[axis] = (0, ladder.length_of(signature, warm.shapes) - length)
        padded[name] = np.pad(padded[name], widths, constant_values=padding.fills[name])
    outputs = taken_rows(signature.outputs, engine.run(padded, profile), rows)
    for name, axes in padding.output_axes.items():
        for axis in axes:
            outputs[name] = outputs[name].take(range(length), axis)
    return outputs


def _nearest_warm_shape(
    signature: Signature, padding: Padding, shapes: tuple[Shape, ...], profile: int
) -> RunShape | None:
    def holds(warm: RunShape) -> bool:
        return all(
            size <= room
            if axis in (spec.batch_axis, padding.input_axes.get(spec.name))
            else size == room
            for spec, shape, warm_shape in zip(signature.inputs, shapes, warm.shapes, strict=True)
            for axis, (size, room) in enumerate(zip(shape, warm_shape, strict=True))
        )

    on_profile = (one for one in ladder.wanted_shapes(signature) if one.profile == profile)
    fitting = filter(holds, on_profile)
    return min(fitting, key=lambda one: sum(map(math.prod, one.shapes)), default=None)
