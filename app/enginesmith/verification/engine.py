"""Compares an engine with ONNX Runtime's answers on the upload. Runners use it too."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import numpy as np

from enginesmith.backends import ladder
from enginesmith.backends.interface import Engine, RunError, RunShape
from enginesmith.core.findings import OutputError, Verification
from enginesmith.core.signature import Signature
from enginesmith.core.tensors import DTYPES, Array, Arrays
from enginesmith.verification.comparison import Comparer, Difference, Rule

_INDEX = "index"
_REPEATED_BYTES = 2**28


@dataclass(frozen=True)
class Case:
    inputs: Arrays
    outputs: Arrays
    # The indices of the profiles to run it on.
    profiles: tuple[int, ...] = ()

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (*self.inputs.values(), *self.outputs.values()))


@dataclass(frozen=True)
class _StoredCase:
    """Maps tensors' names to their arrays' names in the file."""

    inputs: dict[str, str]
    outputs: dict[str, str]
    profiles: tuple[int, ...]


@dataclass(frozen=True)
class _Index:
    cases: list[_StoredCase]
    rules: dict[str, Rule]
    tolerance: float


def write_reference(
    path: Path, cases: Sequence[Case], rules: dict[str, Rule], tolerance: float
) -> None:
    arrays: Arrays = {}

    def store(array: Array) -> str:
        key = str(len(arrays))
        # The .npy format has no bfloat16.
        arrays[key] = array.astype(np.float32) if array.dtype == DTYPES["BF16"] else array
        return key

    stored = [
        _StoredCase(
            {name: store(array) for name, array in case.inputs.items()},
            {name: store(array) for name, array in case.outputs.items()},
            case.profiles,
        )
        for case in cases
    ]
    arrays[_INDEX] = np.frombuffer(msgspec.json.encode(_Index(stored, rules, tolerance)), np.uint8)
    with path.open("wb") as file:
        np.savez(file, allow_pickle=False, **arrays)


def verify_engine(engine: Engine, signature: Signature, reference: Path) -> Verification:
    index, cases = _read_reference(reference, signature)
    comparer = Comparer(index.rules, index.tolerance, [case.outputs for case in cases])
    # A profile that was added for speed reports under its parent's name.
    runs: dict[str, list[tuple[Arrays, Arrays]]] = {}
    for case in cases:
        for number in case.profiles:
            profile = signature.profiles[number].name
            try:
                outputs = engine.run(case.inputs, number)
            except RunError as error:
                shapes = {name: list(array.shape) for name, array in case.inputs.items()}
                reason = f"The engine cannot run {shapes} on profile '{profile}': {error}"
                return Verification(False, tolerance=index.tolerance, reason=reason)
            runs.setdefault(profile, []).append((case.outputs, outputs))

    differences = {
        (profile, name): comparer.compare(name, pairs)
        for profile, pairs in runs.items()
        for name in index.rules
    }
    if not any(found.flaw for found in differences.values()):
        for key, found in _on_the_ladder(engine, signature, cases, comparer):
            if found.flaw or (found.relative or 0) > (differences[key].relative or 0):
                differences[key] = found
            if found.flaw:
                break

    errors = [
        OutputError(*key, found.max_abs, found.relative, not found.flaw)
        for key, found in differences.items()
    ]
    flaws = [f"On profile '{p}', {one.flaw}." for (p, _), one in differences.items() if one.flaw]
    worst = max((e.max_abs_error for e in errors if e.max_abs_error is not None), default=None)
    result = Verification(not flaws, worst, index.tolerance, " ".join(flaws[:3]) or None, errors)
    random = [name for name, rule in index.rules.items() if rule.kind == "random"]
    if flaws or not random:
        return result
    reason = f"The model draws random numbers, so only the shapes of {random} were compared."
    if len(random) == len(index.rules):
        return Verification(None, reason=reason)
    return replace(result, reason=reason)


def _on_the_ladder(
    engine: Engine, signature: Signature, cases: Sequence[Case], comparer: Comparer
) -> Iterator[tuple[tuple[str, str], Difference]]:
    """TensorRT-RTX compiles kernels for each shape, so right corners say little of the shapes
    between. Where rows are independent, a case's rows can be repeated to any batch size."""
    # One near tie, repeated in every row, would look like many wrong values.
    names = [name for name, rule in comparer.rules.items() if rule.kind == "close"]
    verified = {signature.profiles[number].name for case in cases for number in case.profiles}
    for run_shape in ladder.wanted_shapes(signature) if signature.batchable else ():
        profile = signature.profiles[run_shape.profile].name
        try:
            if profile not in verified or engine.lane_bytes(run_shape) is None:
                continue
            if (case := _repeated(signature, cases, run_shape)) is None:
                continue
            outputs = engine.run(case.inputs, run_shape.profile)
        except RunError:
            continue  # It will stay off the ladder.
        for name in names:
            found = comparer.compare(name, [(case.outputs, outputs)])
            flaw = found.flaw and f"at the shape {list(run_shape.shapes[0])}, {found.flaw}"
            yield (profile, name), replace(found, flaw=flaw)


def _repeated(signature: Signature, cases: Sequence[Case], run_shape: RunShape) -> Case | None:
    rows = run_shape.shapes[0][0]
    for case in cases:
        shapes = [case.inputs[spec.name].shape for spec in signature.inputs]
        if shapes[0][0] and ladder.with_rows(shapes, rows) == run_shape.shapes:
            if case.nbytes // shapes[0][0] * rows > _REPEATED_BYTES:
                return None
            inputs, outputs = (
                {name: array.take(range(rows), 0, mode="wrap") for name, array in arrays.items()}
                for arrays in (case.inputs, case.outputs)
            )
            return Case(inputs, outputs)
    return None


def _read_reference(path: Path, signature: Signature) -> tuple[_Index, list[Case]]:
    with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
        index = msgspec.json.decode(arrays[_INDEX].tobytes(), type=_Index)
        return index, [
            Case(
                {s.name: arrays[case.inputs[s.name]].astype(s.dtype) for s in signature.inputs},
                {name: arrays[key] for name, key in case.outputs.items()},
                case.profiles,
            )
            for case in index.cases
        ]
