"""Where to clip each activation. Its largest value would spend most of int8 on a few outliers."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from enginesmith.core.tensors import Array, Arrays
from enginesmith.doctor.graph.editing import Editor, Type
from enginesmith.doctor.precision.probing import probe

STEPS = 127
_DRAWN = 2**17
# Magnitudes are counted in bins that are each 2% wider than the last.
_EDGES = np.geomspace(2.0**-40, 2.0**40, 80 * 32 + 1)


def clip_points(
    model: ir.Model, values: Sequence[ir.Value], batches: Sequence[Arrays], work_dir: Path
) -> dict[ir.Value, float]:
    """From a histogram of each tensor, of which only a fixed number of entries is fetched."""
    shared: list[ir.Value] = []

    def draw(edit: Editor, value: ir.Value) -> list[ir.Value]:
        if not shared:
            shared.append(edit.const(np.random.default_rng(0).integers(0, 2**40, _DRAWN)))
        flat = edit.op("Concat", edit.reshape(value, -1), edit.const([0], Type.FLOAT), axis=0)
        return [edit.op("Gather", flat, edit.op("Mod", shared[0], edit.op("Size", flat)))]

    counts = np.zeros((len(values), len(_EDGES) - 1))
    for drawn in probe(model, values, draw, batches, work_dir):
        counts += [np.histogram(np.abs(entries), _EDGES)[0] for entries in drawn]
    return {value: _least_error(row) for value, row in zip(values, counts, strict=True)}


def _least_error(counts: Array) -> float:
    """Clipping errs by what it cuts off, and rounding by up to half a step."""
    sizes, counts = _EDGES[1:][counts > 0], counts[counts > 0]
    if not len(sizes):
        return 1.0
    clips = sizes[:, None]
    rounding = np.minimum(sizes, clips / STEPS / np.sqrt(12))
    errors = np.where(sizes > clips, sizes - clips, rounding) ** 2
    return float(sizes[np.argmin(errors @ counts)])
