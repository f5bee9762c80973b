"""The last step of a build: the cases that an engine must answer, and its verification."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from enginesmith.backends import ladder, load_engine
from enginesmith.backends.interface import Engine, RunError
from enginesmith.builder.steps.context import BuildContext
from enginesmith.builder.steps.verify.batchability import with_batching
from enginesmith.builder.steps.verify.device import choose_device, may_use_gpu
from enginesmith.builder.steps.verify.examples import verify_examples
from enginesmith.builder.steps.verify.signature import plain_signature
from enginesmith.core.findings import Finding, OutputError, Verification
from enginesmith.core.fixes import advise, joined, offer
from enginesmith.core.profiles import Profile
from enginesmith.core.signature import Signature
from enginesmith.core.speed import Speed
from enginesmith.core.tensors import TensorSpec
from enginesmith.doctor.diagnosis.causes import FALLBACK
from enginesmith.doctor.profiles.inputs import with_other_branch
from enginesmith.doctor.profiles.planning import REFERENCE_BYTES
from enginesmith.doctor.profiles.space import Sizes, resized
from enginesmith.doctor.proofs.tolerances import TOLERANCES, engine_tolerance
from enginesmith.doctor.refusal import Refusal
from enginesmith.doctor.subject import Subject
from enginesmith.verification.cases import Case, case_for, with_rows, write_cases
from enginesmith.verification.comparison import Comparer
from enginesmith.verification.engine import verify_engine
from enginesmith.verification.timing import time_engine

_FEWEST_CASES = 3
_LANE_ROWS = 3
_FLOAT32_TOLERANCE = TOLERANCES["fp32"].onnxruntime
# A larger share of an output's range is a wrong answer, whatever the precision.
_ROUNDING_AT_MOST = 0.3
_CHECK_YOURSELF = "Check its answers yourself, or upload examples with their replies."


class WrongEngine(Refusal):
    pass


def verify(
    build: BuildContext, subject: Subject, profiles: list[Profile], outputs: Sequence[TensorSpec]
) -> Path | None:
    """Sets the signature and verification. Returns the cases for runners to compare with."""
    build.phase("verify", "Running the original on ONNX Runtime")
    cases = _cases(build, subject, profiles)
    cases = [replace(case, outputs=build.task.engine_outputs(case.outputs)) for case in cases]
    build.signature = signature = plain_signature(build, subject, profiles, outputs, cases)
    build.reporter.progress("verify", 0.3)
    options, path = build.job.options, build.cases
    comparer = _comparer(build, subject, cases)
    tolerance = comparer.tolerance
    if not cases:
        return _verify_with_no_reference(build, subject, signature, comparer)

    signature = with_batching(build, subject, signature, None)
    if own := build.task.own_outputs(outputs):
        signature = replace(signature, outputs=own, padding=None)
    build.signature = signature
    _note_new_sizes(build, signature)
    if signature.padding and build.backend == "tensorrt":
        _add_buckets(build, subject, signature, cases)
    build.reporter.progress("verify", 0.6)
    # ONNX Runtime on a CPU rounds as the reference does, unless the precision is low.
    allows_rounding = not options.tolerance and tolerance > _FLOAT32_TOLERANCE
    allows_rounding &= any(rule.kind != "random" for rule in comparer.rules.values())
    measures_later = allows_rounding and _may_measure_later(build, comparer)
    if allows_rounding and not measures_later:
        cases = _with_instability(build, subject, cases, comparer)
    build.reference.close()
    write_cases(path, cases, comparer)
    if not build.can_run:
        reason = "This host has no GPU to run the engine. It will be verified at its first load."
        build.verification = Verification(None, tolerance=tolerance, reason=reason)
        build.reporter.log(reason)
        verify_examples(build, None, cases, comparer)
        return path

    engine = _load(build, signature)
    result = verify_engine(engine, signature, path)
    if measures_later and not _passed_easily(result, tolerance):
        cases = _with_instability(build, subject, cases, comparer)
        build.reference.close()
        write_cases(path, cases, comparer)
        result = verify_engine(engine, signature, path)
    build.verification = result
    if result.passed is False:
        raise WrongEngine(_wrong(build, result, has_sample=subject.prober.sample is not None))
    engine.save_cache()
    usual = sorted(cases, key=lambda case: case.nbytes)[len(cases) // 2]
    winner = choose_device(build, engine, signature, usual, path)
    verify_examples(build, winner, cases, comparer)
    build.speed = Speed(time_engine(winner, signature, cases, build.job.times_lanes))
    if result.reason and not build.verification.end_to_end:
        build.note(Finding("warning", "unverified", result.reason, _CHECK_YOURSELF))
    build.reporter.log(f"Compared {len(cases)} cases; the largest error is {result.max_abs_error}")
    if not engine.is_on_gpu or result.passed is None:
        return None
    write_cases(path, _for_lanes(signature, cases), comparer)
    return path


def _comparer(build: BuildContext, subject: Subject, cases: Sequence[Case]) -> Comparer:
    options = build.job.options
    asked = [options.precision] if options.precision in ("fp16", "int8") else []
    # CUDA multiplies fp32 as TF32 under either runtime.
    rounding = "tensorrt" if may_use_gpu(build) else build.backend
    tolerance = options.tolerance or engine_tolerance(rounding, subject.precision, *asked)
    rules = build.task.engine_rules(subject.rules)
    comparer = Comparer(rules, tolerance, [case.outputs for case in cases])
    comparer.scales |= build.task.known_scales()
    return comparer


def _verify_with_no_reference(
    build: BuildContext, subject: Subject, signature: Signature, comparer: Comparer
) -> Path | None:
    """Leaves the examples as the only check. Returns their file, if they await a first load."""
    reason = subject.no_reference or "every shape of its profiles is too large for a CPU"
    engine = _load(build, signature) if build.can_run else None
    build.signature = with_batching(build, subject, signature, engine)
    message = f"The engine is unverified, as ONNX Runtime cannot run the original: {reason}"
    build.verification = Verification(None, reason=message)
    write_cases(build.cases, [], comparer)
    verify_examples(build, engine, [], comparer)
    if not build.verification.end_to_end:
        build.note(Finding("warning", "unverified", message, _CHECK_YOURSELF))
    if engine:
        engine.save_cache()
    return build.cases if build.job.examples and not engine else None


def is_rounding(output: OutputError) -> bool:
    """Tells whether an output is near enough for rounding to be the cause of its error."""
    return output.relative_error is not None and output.relative_error < _ROUNDING_AT_MOST


def _wrong(build: BuildContext, result: Verification, has_sample: bool) -> Finding:
    other_runtime = joined("Try another release or edition of TensorRT.", FALLBACK)
    if build.backend != "tensorrt":
        other_runtime = joined("Try another release of ONNX Runtime.")
    if not result.outputs:
        message = f"The model compiles, but does not run. {result.reason}"
        fix = joined("This is the runtime's fault.", other_runtime)
        return Finding("error", "engine_cannot_run", message, fix)
    is_lowered = build.job.options.precision != "model"
    fix = offer("Use {}.", precision="model") if is_lowered else other_runtime
    if all(output.passed or is_rounding(output) for output in result.outputs):
        fix = joined(
            fix,
            None if has_sample else advise("Or upload real inputs: {}.", sample="@inputs.npz"),
            f"If this error is acceptable, raise tolerance from {result.tolerance:g}, which is a "
            "share of an output's largest value.",
        )
    elif not is_lowered:
        fix = joined("This is more than rounding.", fix)
    message = f"The engine's answers differ from ONNX Runtime's on the upload. {result.reason}"
    return Finding("error", "verification_failed", message, fix)


def _may_measure_later(build: BuildContext, comparer: Comparer) -> bool:
    """Tells whether the engine can first show, by itself, that it needs no allowance for rounding.

    Measuring that allowance runs every case on the CPU again, which can be a third of a build.
    """
    is_plain = all(r.is_continuous and not r.has_probabilities for r in comparer.rules.values())
    return is_plain and build.can_run and not (build.job.examples or may_use_gpu(build))


def _passed_easily(result: Verification, tolerance: float) -> bool:
    """Tells whether the errors leave a margin for the runners, which compare again as they load."""
    errors = [output.relative_error for output in result.outputs]
    return bool(result.passed) and all(one is not None and one <= tolerance / 2 for one in errors)


def _with_instability(
    build: BuildContext, subject: Subject, cases: list[Case], comparer: Comparer
) -> list[Case]:
    if build.job.options.precision == "fp16":
        measured = _measure_instability(build, subject, cases, comparer, is_half=True)
        found = [case.instability for case in measured]
        # A sum that fp16 ruins is no excuse, as it can be kept in fp32.
        if not any(comparer.is_too_unstable(name, one) for one in found for name in comparer.rules):
            return measured
    return _measure_instability(build, subject, cases, comparer, is_half=False)


def _measure_instability(
    build: BuildContext, subject: Subject, cases: list[Case], comparer: Comparer, is_half: bool
) -> list[Case]:
    from enginesmith.doctor.proofs.rounding import with_rounded_products

    prober = subject.prober
    graph = with_rounded_products(
        prober.model, build.job.work_dir / f"rounded-{is_half}.onnx", is_half
    )
    if graph is None:
        return cases
    build.reporter.log("Measuring how far rounding alone moves the original's answers")
    measured = []
    for case in cases:
        with contextlib.suppress(RunError):  # The usual limits hold then.
            rounded = build.reference.run(graph, build.task.upload_inputs(case.inputs), prober.rows)
            rounded = build.task.engine_outputs(rounded)
            case = replace(case, instability=comparer.instability(case.outputs, rounded))
        measured.append(case)
    return measured


def _for_lanes(signature: Signature, cases: list[Case]) -> list[Case]:
    """Returns the few rows that a runner checks its warm shapes with, at every load."""
    matches = (case_for(signature, cases, shape) for shape in ladder.wanted_shapes(signature))
    kept = []
    for case in {id(case): case for case in matches if case}.values():
        rows = ladder.rows_of(signature, [case.inputs[s.name].shape for s in signature.inputs])
        kept.append(with_rows(signature, case, min(rows, _LANE_ROWS)))
    return kept


def _note_new_sizes(build: BuildContext, signature: Signature) -> None:
    has_new_sizes = any(ladder.has_free_sizes(signature, i) for i in range(len(signature.profiles)))
    if has_new_sizes and build.compiler.compiles_at_run_time:
        message = (
            "TensorRT-RTX may compile kernels at the first request of a new size, which can take "
            "over a second. Requests at sizes that it has seen do not wait for that."
        )
        fix = "Send few distinct sizes, or use standard TensorRT, which compiles only as it builds."
        build.note(Finding("info", "new_sizes_compile", message, fix))


def _load(build: BuildContext, signature: Signature) -> Engine:
    build.reporter.log("Loading the engine")
    # ONNX Runtime begins on the CPU.
    config = replace(build.job.config, gpu=build.backend == "tensorrt")
    return load_engine(build.backend, build.engine, signature, config)


def _cases(build: BuildContext, subject: Subject, profiles: list[Profile]) -> list[Case]:
    """Makes the cases that verification runs.

    Each shape is run once, on every profile that has it as a corner.
    """
    recipe, prober, space = build.recipe, subject.prober, subject.prober.space
    if (base := recipe.base) is None or subject.no_reference:
        return []
    planned = {one.name: one for one in recipe.profiles}
    wanted: dict[tuple[Sizes, int], list[int]] = {}
    for number, profile in enumerate(profiles):
        plan = planned[profile.name]
        if profile.added:
            spans = tuple((1, 1, 1) if i in space.batch else s for i, s in enumerate(plan.spans))
            plan = replace(plan, spans=spans)
        shapes = plan.cases(space, recipe.case_cap)
        if any(map(prober.failure, shapes)) and plan.profile(space).holds(space.extents(base)):
            shapes.append(base)  # Or the smallest corner might be all that is compared.
        if prober.sample is not None:
            own = space.sizes_of(prober.sample)
            own = resized(own, space.batch, shapes[0][space.batch[0]] if space.batch else 0)
            fits = planned[profile.name].profile(space).holds(space.extents(own))
            shapes += [own] if fits and own not in shapes else []
        for sizes in shapes:
            wanted.setdefault((sizes, 0), []).append(number)
    (first, _), numbers = next(iter(wanted.items()))
    wanted |= {(first, seed): numbers for seed in range(1, 1 + _FEWEST_CASES - len(wanted))}

    cases: list[Case] = []
    for (sizes, seed), numbers in wanted.items():
        with contextlib.suppress(RunError):  # The corners that must run were checked before.
            case = replace(prober.case(sizes, seed), profiles=tuple(numbers))
            covered = {number for one in cases for number in one.profiles}
            if _is_small(case, *cases) or set(numbers) - covered:
                cases.append(replace(case, inputs=build.task.engine_inputs(case.inputs)))
                build.reporter.log(f"Case {len(cases)}: {space.describe(sizes)}")
    if space.switches and cases and not recipe.fixed_values:
        with contextlib.suppress(RunError):  # That branch may be for other sizes.
            inputs = with_other_branch(space, prober.inputs(first, 0))
            outputs = build.reference.run(prober.model, inputs, prober.rows)
            cases.append(Case(build.task.engine_inputs(inputs), outputs, tuple(wanted[first, 0])))
    return cases


def _add_buckets(
    build: BuildContext, subject: Subject, signature: Signature, cases: list[Case]
) -> None:
    """Adds a case for each padded length, which verification repeats to every batch size."""
    space, seen = subject.prober.space, set()
    for run_shape in sorted(
        ladder.wanted_shapes(signature), key=lambda run_shape: run_shape.shapes
    ):
        pairs = zip(signature.inputs, run_shape.shapes, strict=True)
        sizes = space.sizes_of({spec.name: np.broadcast_to(0, shape) for spec, shape in pairs})
        length = ladder.length_of(signature, run_shape.shapes)
        if length not in seen and space.cost(sizes) <= build.recipe.case_cap:
            seen.add(length)
            with contextlib.suppress(RunError):
                if _is_small(case := subject.prober.case(sizes), *cases):
                    cases.append(case)


def _is_small(*cases: Case) -> bool:
    return sum(case.nbytes for case in cases) <= REFERENCE_BYTES
