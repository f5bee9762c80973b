"""The last step of a build: the engine's signature, and its verification."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from enginesmith.backends import ladder, load_engine
from enginesmith.backends.interface import Engine, RunError
from enginesmith.build.imaging import pixel_inputs, pixel_specs
from enginesmith.build.sharing import with_sharing
from enginesmith.build.state import Build, Subject
from enginesmith.doctor.boundary import output_types
from enginesmith.doctor.planning import REFERENCE_BYTES
from enginesmith.doctor.refusal import refusal
from enginesmith.doctor.space import Sizes, resized
from enginesmith.doctor.tolerances import engine_tolerance
from enginesmith.doctor.verification import Case, verify_engine, write_reference
from enginesmith.findings import Finding, Verification
from enginesmith.profiles import Profile
from enginesmith.signature import Signature
from enginesmith.tensors import DATATYPES, FREE, Shape, TensorSpec

_FEWEST_CASES = 3


def qualify(
    build: Build, subject: Subject, profiles: list[Profile], outputs: Sequence[TensorSpec]
) -> Path | None:
    """Sets the signature and verification. Returns the cases that are left for the first load."""
    build.phase("verify", "Running the original on ONNX Runtime")
    cases = _cases(build, subject, profiles)
    specs = pixel_specs(build, _inputs(build)), _outputs(build, subject, outputs, cases)
    signature = Signature(*specs, profiles, images=build.recipe.images, labels=build.labels)
    build.signature = signature
    build.reporter.progress("verify", 0.3)
    if not cases:
        reason = subject.no_reference or "every shape of its profiles is too large for a CPU"
        engine = _load(build, signature) if build.can_run else None
        build.signature = with_sharing(build, subject, signature, engine)
        message = f"The engine is unverified, as ONNX Runtime cannot run the original: {reason}"
        build.verification = Verification(None, reason=message)
        build.note(Finding("warning", "unverified", message, "Check its answers yourself."))
        if engine:
            engine.save_cache()
        return None

    build.signature = signature = with_sharing(build, subject, signature, None)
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


def _load(build: Build, signature: Signature) -> Engine:
    build.reporter.log("Loading the engine")
    return load_engine(build.backend, build.engine, signature, build.job.config)


def _cases(build: Build, subject: Subject, profiles: list[Profile]) -> list[Case]:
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


def _add_buckets(build: Build, subject: Subject, signature: Signature, cases: list[Case]) -> None:
    """A case for each padded length, which verification repeats to every batch size."""
    space, seen = subject.prober.space, set()
    for rung in sorted(ladder.wanted_rungs(signature), key=lambda rung: rung.shapes):
        pairs = zip(signature.inputs, rung.shapes, strict=True)
        sizes = space.sizes_of({spec.name: np.broadcast_to(0, shape) for spec, shape in pairs})
        length = ladder.length_of(signature, rung.shapes)
        if length not in seen and space.cost(sizes) <= build.recipe.case_cap:
            seen.add(length)
            with contextlib.suppress(RunError):
                if _is_small(case := subject.prober.case(sizes), *cases):
                    cases.append(case)


def _is_small(*cases: Case) -> bool:
    return sum(case.nbytes for case in cases) <= REFERENCE_BYTES


def _inputs(build: Build) -> list[TensorSpec]:
    misleading = build.recipe.misleading_axes
    return [
        replace(
            spec,
            dim_names=tuple(
                None if (spec.name, index) in misleading else name
                for index, name in enumerate(spec.dim_names)
            ),
        )
        for spec in build.recipe.inputs
    ]


def _outputs(
    build: Build, subject: Subject, reported: Sequence[TensorSpec], cases: Sequence[Case]
) -> list[TensorSpec]:
    """The runtime's shapes, where the runs bear them out. Declared ones are often wrong."""
    by_name = {spec.name: spec for spec in reported}
    specs = []
    for name, datatype in output_types(subject.outline).items():
        if name not in by_name:
            message = f"The runtime dropped or renamed output '{name}'."
            raise refusal("wrong_output", message, "Give it an Identity node of its own.")
        seen = [case.outputs[name].shape for case in cases]
        shape = by_name[name].shape
        wrong = [one for one in seen if not _fits(one, shape)]
        if wrong and build.backend == "tensorrt":
            raise refusal(
                "wrong_output",
                f"TensorRT gives output '{name}' the shape {list(shape)}, but the model "
                f"returns {list(wrong[0])}.",
                "Export it with that axis dynamic. Or use fallback=true.",
            )
        if wrong:
            shape = _widened(seen, (shape, subject.outline.shape(name)))
        if datatype is None:
            datatype = DATATYPES[cases[0].outputs[name].dtype] if cases else by_name[name].datatype
        specs.append(TensorSpec(name, datatype, shape))
    return specs


def _fits(shape: Shape, pattern: Shape) -> bool:
    sizes = zip(shape, pattern, strict=False)
    return len(shape) == len(pattern) and all(want in (FREE, have) for have, want in sizes)


def _widened(seen: Sequence[Shape], claims: Sequence[Shape | None]) -> Shape:
    """The first claim of the right rank, free wherever a run contradicts it."""
    rank = max(map(len, seen))
    claim = next((one for one in claims if one and len(one) == rank), (FREE,) * rank)
    return tuple(
        size if all(len(one) == rank and one[axis] == size for one in seen) else FREE
        for axis, size in enumerate(claim)
    )
