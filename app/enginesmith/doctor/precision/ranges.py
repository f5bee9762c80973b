"""The lowest and highest value of every fp32 tensor, from runs on ONNX Runtime."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from enginesmith.backends.onnxruntime import open_session, session_options
from enginesmith.doctor import graph_files
from enginesmith.doctor.repairs.editing import Editor, Type, constant, type_of
from enginesmith.doctor.repairs.inference import tidy
from enginesmith.doctor.repairs.steps import fresh_path
from enginesmith.tensors import Array, Arrays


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
    for results in _run(_probes(model, probed), cases, work_dir):
        for value, low, high in zip(probed, results[::2], results[1::2], strict=True):
            # The reductions of an empty tensor cross over.
            found = (float(low), float(high)) if not low > high else ()
            ranges[value] = ranges.get(value, Span()).including(*found)
    return ranges


def outputs_of(model: ir.Model, case: Arrays, work_dir: Path) -> list[Array]:
    return _run(model, [case], work_dir)[0]


def _span(array: Array | None) -> Span:
    assert array is not None
    finite = np.isfinite(array)
    return Span(
        float(array.min(initial=0, where=finite)), float(array.max(initial=0, where=finite))
    )


def _probes(model: ir.Model, values: Sequence[ir.Value]) -> ir.Model:
    copy = model.clone()
    twins = ir.convenience.create_value_mapping(copy.graph, include_subgraphs=False)
    editor = Editor(copy)
    probes = []
    for value in (twins[str(value.name)] for value in values):
        editor.after(value)
        probes += [editor.op(op, value, keepdims=0) for op in ("ReduceMin", "ReduceMax")]
    for probe in probes:
        probe.dtype = Type.FLOAT
    copy.graph.outputs.clear()
    copy.graph.outputs.extend(probes)
    tidy(copy)
    return copy


def _run(model: ir.Model, cases: Sequence[Arrays], folder: Path) -> list[list[Array]]:
    options = session_options()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    # In the file's order each tensor is reduced as soon as it exists, and can then be freed.
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    options.enable_cpu_mem_arena = False
    path = graph_files.save(model, fresh_path(folder, "ranges"))
    try:
        session = open_session(path, options)
        types = {str(value.name): type_of(value).numpy() for value in model.graph.inputs}
        return [
            session.run(
                None, {name: np.asarray(case[name], dtype) for name, dtype in types.items()}
            )
            for case in cases
        ]
    finally:
        graph_files.remove(path)
