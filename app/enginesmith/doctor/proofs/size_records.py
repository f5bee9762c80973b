"""Compares the runs of a graph at several sizes, to tell what changes with the size."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from enginesmith.core.tensors import Array, Shape
from enginesmith.doctor.graph.editing import constant
from enginesmith.doctor.graph.evaluation import Data

# Enough for any shape, and for the numbers that are worked out from one.
_KEPT_ELEMENTS = 64


@dataclass(frozen=True)
class _Sighting:
    # For a sequence, its length.
    shape: Shape
    elements: Array | None


class SizeRecords:
    def __init__(self) -> None:
        # For each run and value, one sighting for each step of the loops around that value.
        self._runs: list[dict[ir.Value | None, list[_Sighting]]] = []

    def begin_run(self) -> None:
        self._runs.append(defaultdict(list))

    def add(self, value: ir.Value, data: Data) -> None:
        is_kept = not isinstance(data, list) and data.size <= _KEPT_ELEMENTS
        self._runs[-1][value].append(_Sighting(_shape_of(data), data if is_kept else None))

    def varying_axes(self, value: ir.Value | None) -> list[bool]:
        """Tells for each axis of a value whether another run gave it another size."""
        seen = self._runs[-1].get(value)
        varying = [False] * len(seen[-1].shape if seen else _shape_of(constant(value)))
        for ours, theirs in self._pairs(value):
            if len(ours.shape) == len(theirs.shape) == len(varying):
                sizes = zip(varying, ours.shape, theirs.shape, strict=True)
                varying = [known or left != right for known, left, right in sizes]
        return varying

    def steady_elements(self, value: ir.Value) -> Array:
        """Tells where a small value was the same in every run."""
        pairs = self._pairs(value)
        if not pairs or any(a.elements is None or a.shape != b.shape for a, b in pairs):
            return np.array(False)
        return np.asarray(np.all([a.elements == b.elements for a, b in pairs], axis=0))

    def are_always_equal(self, left: ir.Value | None, right: ir.Value | None) -> bool:
        """Tells whether two small values were equal in every run."""
        pairs = [
            pair
            for run in self._runs
            for pair in zip(run.get(left, []), run.get(right, []), strict=False)
        ]
        return bool(pairs) and all(
            a.elements is not None and a.shape == b.shape and (a.elements == b.elements).all()
            for a, b in pairs
        )

    def _pairs(self, value: ir.Value | None) -> list[tuple[_Sighting, _Sighting]]:
        *others, ours = (run.get(value, []) for run in self._runs)
        return [pair for theirs in others for pair in zip(ours, theirs, strict=False)]


def _shape_of(data: Data) -> Shape:
    return (len(data),) if isinstance(data, list) else np.shape(data)
