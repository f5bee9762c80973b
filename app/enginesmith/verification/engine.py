"""Compares an engine with ONNX Runtime's answers on the upload. Runners use it too."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from enginesmith.backends import ladder
from enginesmith.backends.interface import Engine, RunError, RunShape
from enginesmith.core.findings import OutputError, Verification
from enginesmith.core.signature import Signature
from enginesmith.core.tensors import Arrays
from enginesmith.verification.cases import Case, case_for, read_cases, taken_rows, with_rows
from enginesmith.verification.comparison import Comparer, Difference, Pair


def verify_engine(engine: Engine, signature: Signature, reference: Path) -> Verification:
    cases, comparer = read_cases(reference, signature)
    if not cases:
        return Verification(None, reason="ONNX Runtime cannot run the original.")
    # A profile that was added for speed reports under its parent's name.
    runs: dict[str, list[Pair]] = {}
    for case in cases:
        for number in case.profiles:
            profile = signature.profiles[number].name
            try:
                outputs = engine.run(case.inputs, number)
            except RunError as error:
                shapes = {name: list(array.shape) for name, array in case.inputs.items()}
                reason = f"The engine cannot run {shapes} on profile '{profile}': {error}"
                return Verification(False, tolerance=comparer.tolerance, reason=reason)
            runs.setdefault(profile, []).append(case.against(outputs))

    differences = {
        (profile, name): comparer.compare(name, pairs)
        for profile, pairs in runs.items()
        for name in comparer.rules
    }
    if not any(found.flaw for found in differences.values()):
        for key, found in _at_warm_shapes(engine, signature, cases, comparer):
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
    result = Verification(not flaws, worst, comparer.tolerance, " ".join(flaws[:3]) or None, errors)
    return result if flaws else _with_doubts(result, cases, comparer)


def compare_repeated(
    signature: Signature, comparer: Comparer, case: Case, run_shape: RunShape, outputs: Arrays
) -> Iterator[tuple[str, Difference]]:
    """Compares each output with the case's.

    `outputs` are for the inputs of `case`, with its rows repeated to `run_shape`.
    """
    rows = ladder.rows_of(signature, run_shape.shapes)
    whole = distinct = with_rows(signature, case, rows).against(outputs)
    own = ladder.rows_of(signature, [case.inputs[spec.name].shape for spec in signature.inputs])
    if own < rows:
        distinct = case.against(taken_rows(signature.outputs, outputs, own))
    for name, rule in comparer.rules.items():
        # One near tie, repeated in every row, would look like many wrong values.
        found = comparer.compare(name, [whole if rule.is_continuous else distinct])
        flaw = found.flaw and f"at the shape {list(run_shape.shapes[0])}, {found.flaw}"
        yield name, replace(found, flaw=flaw)


def _at_warm_shapes(
    engine: Engine, signature: Signature, cases: Sequence[Case], comparer: Comparer
) -> Iterator[tuple[tuple[str, str], Difference]]:
    """Compares the answers at each warm shape.

    TensorRT-RTX picks kernels for each shape, so right corners say little of those between.
    """
    verified = {signature.profiles[number].name for case in cases for number in case.profiles}
    for run_shape in ladder.wanted_shapes(signature) if signature.batchable else ():
        profile, case = (
            signature.profiles[run_shape.profile].name,
            case_for(signature, cases, run_shape),
        )
        try:
            if case is None or profile not in verified or engine.lane_bytes(run_shape) is None:
                continue
            rows = ladder.rows_of(signature, run_shape.shapes)
            outputs = engine.run(taken_rows(signature.inputs, case.inputs, rows), run_shape.profile)
        except RunError:
            continue  # It will stay off the ladder.
        for name, found in compare_repeated(signature, comparer, case, run_shape, outputs):
            yield (profile, name), found


def _with_doubts(result: Verification, cases: Sequence[Case], comparer: Comparer) -> Verification:
    """Says which outputs passed only because nothing could be asked of them."""
    random = [name for name, rule in comparer.rules.items() if rule.kind == "random"]
    unstable = [
        name
        for name in comparer.rules
        if all(comparer.is_too_unstable(name, case.instability) for case in cases)
    ]
    reasons = {
        f"The model draws random numbers, so the values of {random} were not compared.": random,
        f"Rounding alone changes {unstable} too much for a comparison to tell.": unstable,
    }
    reason = " ".join(text for text, names in reasons.items() if names) or None
    if len({*random, *unstable}) == len(comparer.rules):
        return Verification(None, reason=reason)
    return replace(result, reason=reason)
