"""Inputs with ONNX Runtime's answers on the upload, and the file that a build keeps them in."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec
import numpy as np

from enginesmith.backends import ladder
from enginesmith.backends.interface import RunShape
from enginesmith.core.signature import Signature
from enginesmith.core.tensors import Array, Arrays, TensorSpec, for_npy
from enginesmith.verification.comparison import Comparer, Pair, Rule
from enginesmith.verification.detections import at_picked_anchors

_INDEX = "index"
_REPEATED_BYTES = 2**28


@dataclass(frozen=True)
class Case:
    inputs: Arrays
    outputs: Arrays
    # The indices of the profiles to run it on.
    profiles: tuple[int, ...] = ()
    # By output: how far rounding alone moves the answer. See `Comparer.instability`.
    instability: dict[str, float] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (*self.inputs.values(), *self.outputs.values()))

    def against(self, outputs: Arrays) -> Pair:
        return Pair(at_picked_anchors(self.outputs, outputs), outputs, self.instability)


@dataclass(frozen=True)
class _StoredCase:
    """Maps tensors' names to their arrays' names in the file."""

    inputs: dict[str, str]
    outputs: dict[str, str]
    profiles: tuple[int, ...]
    instability: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class _Index:
    cases: list[_StoredCase]
    rules: dict[str, Rule]
    tolerance: float
    scales: dict[str, float] = field(default_factory=dict)


def write_cases(path: Path, cases: Sequence[Case], comparer: Comparer) -> None:
    arrays: Arrays = {}

    def store(array: Array) -> str:
        key = str(len(arrays))
        arrays[key] = for_npy(array)
        return key

    stored = [
        _StoredCase(
            {name: store(array) for name, array in case.inputs.items()},
            {name: store(array) for name, array in case.outputs.items()},
            case.profiles,
            case.instability,
        )
        for case in cases
    ]
    index = _Index(stored, dict(comparer.rules), comparer.tolerance, comparer.scales)
    arrays[_INDEX] = np.frombuffer(msgspec.json.encode(index), np.uint8)
    with path.open("wb") as file:
        np.savez(file, allow_pickle=False, **arrays)


def read_cases(path: Path, signature: Signature) -> tuple[list[Case], Comparer]:
    with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
        index = msgspec.json.decode(arrays[_INDEX].tobytes(), type=_Index)
        cases = [
            Case(
                {s.name: arrays[case.inputs[s.name]].astype(s.dtype) for s in signature.inputs},
                {name: _restored(arrays[key]) for name, key in case.outputs.items()},
                case.profiles,
                case.instability,
            )
            for case in index.cases
        ]
    comparer = Comparer(index.rules, index.tolerance, [case.outputs for case in cases])
    comparer.scales |= index.scales
    return cases, comparer


def _restored(array: Array) -> Array:
    return array.astype(object) if array.dtype.kind == "U" else array


def case_for(signature: Signature, cases: Sequence[Case], run_shape: RunShape) -> Case | None:
    """One of that shape or, where rows are independent, one that differs only in its rows."""
    rows = ladder.rows_of(signature, run_shape.shapes)
    for case in cases:
        shapes = tuple(case.inputs[spec.name].shape for spec in signature.inputs)
        own = ladder.rows_of(signature, shapes)
        if signature.batchable and own and case.nbytes // own * rows <= _REPEATED_BYTES:
            shapes = ladder.with_rows(signature, shapes, rows)
        if shapes == run_shape.shapes:
            return case
    return None


def with_rows(signature: Signature, case: Case, rows: int) -> Case:
    """Its rows, cut or repeated to that many."""
    if not signature.batchable:
        return case
    own = ladder.rows_of(signature, [case.inputs[spec.name].shape for spec in signature.inputs])
    outputs = taken_rows(signature.outputs, case.outputs, rows)
    # The scores that an output's indices are judged by.
    outputs |= {
        name: array.take(range(rows), 0, mode="wrap")
        for name, array in case.outputs.items()
        if name not in outputs and signature.batches_first_axis and array.shape[:1] == (own,)
    }
    return replace(case, inputs=taken_rows(signature.inputs, case.inputs, rows), outputs=outputs)


def largest_instability(cases: Sequence[Case]) -> dict[str, float]:
    names = {name for case in cases for name in case.instability}
    return {name: max(case.instability.get(name, 0) for case in cases) for name in names}


def taken_rows(specs: Sequence[TensorSpec], arrays: Arrays, rows: int, start: int = 0) -> Arrays:
    return {
        spec.name: arrays[spec.name]
        if spec.batch_axis is None
        else arrays[spec.name].take(range(start, start + rows), spec.batch_axis, mode="wrap")
        for spec in specs
    }
