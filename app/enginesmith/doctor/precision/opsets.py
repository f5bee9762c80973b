"""Raises a graph's opset."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from enginesmith.core.tensors import Arrays
from enginesmith.doctor.precision.fp16 import prepare
from enginesmith.doctor.precision.probing import run


def upgraded(model: ir.Model, opsets: Sequence[int], case: Arrays, work_dir: Path) -> ir.Model:
    """At the first of `opsets` that computes the same, as the converter breaks some graphs."""
    if model.opset_imports[""] >= opsets[0]:
        return model
    from onnxscript import version_converter

    logging.getLogger("onnxscript.version_converter").setLevel(logging.ERROR)

    [expected] = run(model, [case], work_dir)
    for opset in opsets:
        if opset <= model.opset_imports[""]:
            break
        try:
            copy = model.clone()
            version_converter.convert_version(copy, opset, fallback=True)
            prepare(copy)
            [actual] = run(copy, [case], work_dir)
            pairs = zip(actual, expected, strict=True)
            is_same = all(np.allclose(new, old, 1e-4, 1e-5, equal_nan=True) for new, old in pairs)
        except Exception:  # It raises whatever its adapters run into.
            continue
        if is_same and copy.opset_imports[""] == opset and _edges(copy) == _edges(model):
            return copy
    return model


def _edges(model: ir.Model) -> list[str | None]:
    return [value.name for value in (*model.graph.inputs, *model.graph.outputs)]
