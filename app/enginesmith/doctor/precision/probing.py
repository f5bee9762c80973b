"""Runs a graph on ONNX Runtime to look at its inner tensors, without holding them all."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from enginesmith.backends.onnxruntime import open_session, session_options
from enginesmith.core.tensors import Array, Arrays
from enginesmith.doctor.graph import graph_files
from enginesmith.doctor.graph.editing import Editor, Type, type_of
from enginesmith.doctor.graph.shape_inference import tidy
from enginesmith.doctor.repairs.steps import fresh_path


def probe(
    model: ir.Model,
    values: Sequence[ir.Value],
    reduce: Callable[[Editor, ir.Value], list[ir.Value]],
    cases: Sequence[Arrays],
    work_dir: Path,
) -> Iterator[list[Array]]:
    """For each case, the small fp32 tensors that `reduce` makes of each of `values`."""
    copy = model.clone()
    twins = ir.convenience.create_value_mapping(copy.graph, include_subgraphs=False)
    editor = Editor(copy)
    probes = []
    for value in (twins[str(value.name)] for value in values):
        editor.after(value)
        probes += reduce(editor, value)
    for output in probes:
        output.dtype = Type.FLOAT
    copy.graph.outputs.clear()
    copy.graph.outputs.extend(probes)
    tidy(copy)
    return run(copy, cases, work_dir)


def run(model: ir.Model, cases: Sequence[Arrays], work_dir: Path) -> Iterator[list[Array]]:
    options = session_options()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    # In the file's order each tensor is reduced as soon as it exists, and can then be freed.
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    options.enable_cpu_mem_arena = False
    path = graph_files.save(model, fresh_path(work_dir, "probes"))
    try:
        session = open_session(path, options)
        types = {str(value.name): type_of(value).numpy() for value in model.graph.inputs}
        for case in cases:
            yield session.run(None, {name: np.asarray(case[name], types[name]) for name in types})
    finally:
        graph_files.remove(path)
