"""The last step of a build: the cases that an engine must answer, and its verification."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from enginesmith.backends import ladder, load_engine
from enginesmith.backends.interface import Engine, RunError
from enginesmith.builder.pipeline.batchability import with_batching
from enginesmith.builder.pipeline.images import pixel_inputs
from enginesmith.builder.pipeline.signature import plain_signature
from enginesmith.builder.pipeline.state import BuildContext, Subject
from enginesmith.core.findings import Finding, Verification
from enginesmith.core.profiles import Profile
from enginesmith.core.signature import Signature
from enginesmith.core.tensors import TensorSpec
from enginesmith.doctor.profiles.planning import REFERENCE_BYTES
from enginesmith.doctor.profiles.space import Sizes, resized
from enginesmith.doctor.proofs.tolerances import engine_tolerance
from enginesmith.doctor.refusal import refusal
from enginesmith.verification.engine import Case, verify_engine, write_reference

_FEWEST_CASES = 3


def verify(
    build: BuildContext, subject: Subject, profiles: list[Profile], outputs: Sequence[TensorSpec]
) -> Path | None:
    """Sets the signature and verification. Returns the cases that are left for the first load."""
    build.phase("verify", "Running the original on ONNX Runtime")
    cases = _cases(build, subject, profiles)
    build.signature = signature = plain_signature(build, subject, profiles, outputs, cases)
    build.reporter.progress("verify", 0.3)
    if not cases:
        reason = subject.no_reference or "every shape of its profiles is too large for a CPU"
        engine = _load(build, signature) if build.can_run else None
        build.signature = with_batching(build, subject, signature, engine)
        message = f"The engine is unverified, as ONNX Runtime cannot run the original: {reason}"
        build.verification = Verification(None, reason=message)
        build.note(Finding("warning", "unverified", message, "Check its answers yourself."))
        if engine:
            engine.save_cache()
        return None

    build.signature = signature = with_batching(build, subject, signature, None)
    if signature.padding and build.backend == "tensorrt":
        _add_buckets(build, subject, signature, cases)
    build.reference.close()
    build.reporter.progress("verify", 0.6)
    options, path = build.job.options, build.job.work_dir / "reference.npz"
    asked = [] if options.precision == "model" else [options.precision]
    tolerance = options.tolerance or engine_tolerance(build.backend, subject.precision, *asked)
    write_reference(path, cases, subject.rules, tolerance)
    if not build.can_run:
        reason = "This host has no GPU to run the engine. It will be verified at its first load."
        build.verification = Verification(None, tolerance=tolerance, reason=reason)
        build.reporter.log(reason)
        return path

    engine = _load(build, signature)
    build.verification = result = verify_engine(engine, signature, path)
    if result.passed is False and not result.outputs:
        raise refusal(
            "engine_cannot_run",
            f"The model compiles, but does not run. {result.reason}",
            "Try another release or edition of TensorRT, or use fallback=true.",
        )
    if result.passed is False:
        fix = "Try precision=model" if asked else "Upload real inputs as sample"
        raise refusal(
            "verification_failed",
            f"The engine's answers differ from ONNX Runtime's on the upload. {result.reason}",
            f"{fix} or, if this error is acceptable, raise tolerance from {tolerance:g}, "
            "which is a share of an output's largest value.",
        )
    engine.save_cache()
    if result.reason:
        build.note(Finding("warning", "unverified", result.reason, "Check its answers yourself."))
    build.reporter.log(f"Compared {len(cases)} cases; the largest error is {result.max_abs_error}")
    return None


def _load(build: BuildContext, signature: Signature) -> Engine:
    build.reporter.log("Loading the engine")
    return load_engine(build.backend, build.engine, signature, build.job.config)


def _cases(build: BuildContext, subject: Subject, profiles: list[Profile]) -> list[Case]:
    """Each shape is run once, on every profile that has it as a corner."""
    recipe, prober, space = build.recipe, subject.prober, subject.prober.space
    if recipe.base is None or subject.no_reference:
        return []
    planned = {one.name: one for one in recipe.profiles}
    wanted: dict[tuple[Sizes, int], list[int]] = {}
    for number, profile in enumerate(profiles):
        plan = planned[profile.name]
        if profile.added:
            spans = tuple((1, 1, 1) if i in space.batch else s for i, s in enumerate(plan.spans))
            plan = replace(plan, spans=spans)
        shapes = plan.cases(space, recipe.case_cap)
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
                cases.append(replace(case, inputs=pixel_inputs(build, case.inputs)))
                build.reporter.log(f"Case {len(cases)}: {space.describe(sizes)}")
    return cases


def _add_buckets(
    build: BuildContext, subject: Subject, signature: Signature, cases: list[Case]
) -> None:
    """A case for each padded length, which verification repeats to every batch size."""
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
