"""The lowest and highest value of every fp32 tensor, from runs on ONNX Runtime."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from enginesmith.core.tensors import Array, Arrays
from enginesmith.doctor.graph.editing import Editor, Type, constant
from enginesmith.doctor.precision.probing import probe


@dataclass(frozen=True)
class Span:
    """It always includes zero. Infinities are left out, as every float type holds them."""

    low: float = 0.0
    high: float = 0.0

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)

    def including(self, *numbers: float) -> "Span":
        finite = [number for number in numbers if math.isfinite(number)]
        return Span(min([self.low, *finite]), max([self.high, *finite]))


Ranges = dict[ir.Value, Span]


def is_fp32(value: ir.Value | None) -> bool:
    return value is not None and value.type == ir.TensorType(Type.FLOAT)


def measure(model: ir.Model, cases: Sequence[Arrays], work_dir: Path) -> Ranges:
    """Covers the main graph. Only two numbers of each tensor leave ONNX Runtime."""
    graph = model.graph
    ranges = {
        value: _span(constant(value)) for value in graph.initializers.values() if is_fp32(value)
    }
    computed = [*graph.inputs, *(value for node in graph for value in node.outputs)]
    probed = [v for v in computed if is_fp32(v) and (v.uses() or v.is_graph_output())]
    if not probed or not cases:
        return ranges
    for results in probe(model, probed, _extremes, cases, work_dir):
        for value, low, high in zip(probed, results[::2], results[1::2], strict=True):
            # The reductions of an empty tensor cross over.
            found = (float(low), float(high)) if not low > high else ()
            ranges[value] = ranges.get(value, Span()).including(*found)
    return ranges


def _span(array: Array | None) -> Span:
    assert array is not None
    finite = np.isfinite(array)
    return Span(
        float(array.min(initial=0, where=finite)), float(array.max(initial=0, where=finite))
    )


def _extremes(edit: Editor, value: ir.Value) -> list[ir.Value]:
    return [edit.op(op, value, keepdims=0) for op in ("ReduceMin", "ReduceMax")]
