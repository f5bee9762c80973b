"""The steps of one build: check, repair, precision, compile, verify. Runs in the build child."""

import contextlib
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import msgspec

from enginesmith.backends import open_compiler
from enginesmith.backends.interface import DeviceError, LoadError, Reporter
from enginesmith.backends.packing import pack
from enginesmith.builder.fallback import SECOND_TRY, after_fallback, may_fall_back
from enginesmith.builder.job import BuildJob, BuildResult, Event, Fault
from enginesmith.builder.steps.check.example_sample import adopt_prepared_sample
from enginesmith.builder.steps.check.inspect import examine
from enginesmith.builder.steps.check.labels import match_labels
from enginesmith.builder.steps.check.parsing import other_causes
from enginesmith.builder.steps.check.profiles import note_chosen_sizes, settle_profiles
from enginesmith.builder.steps.check.sequence_states import check_states
from enginesmith.builder.steps.compile.lengths import (
    read_lengths_from_shapes,
    refuse_sizes_from_values,
)
from enginesmith.builder.steps.compile.refit import refit
from enginesmith.builder.steps.compile.repair import compile_or_repair
from enginesmith.builder.steps.context import BuildContext
from enginesmith.builder.steps.verify.engine import verify
from enginesmith.builder.steps.verify.recheck import recheck
from enginesmith.builder.steps.verify.sample import require_sample_accepted
from enginesmith.builder.steps.verify.wrong_engine import verify_compiled
from enginesmith.core.findings import Finding
from enginesmith.core.fixes import advise, joined, offer
from enginesmith.core.targets import Backend
from enginesmith.doctor.diagnosis.causes import LESS_MEMORY
from enginesmith.doctor.graph.file_kinds import check_kind
from enginesmith.doctor.graph.outline import Outline
from enginesmith.doctor.profiles.prober import Prober
from enginesmith.doctor.proofs.reference import Reference
from enginesmith.doctor.refusal import Refusal, refusal, summarize
from enginesmith.doctor.subject import Recipe, Subject


def run_build(
    job: BuildJob, reporter: Reporter, announce: Callable[[Event], None] = lambda _: None
) -> BuildResult:
    """Runs a job. A bad model gives a result with an error, never an exception."""
    reporter.progress("check", 0.0)
    reporter.log("Checking the model")
    try:
        check_kind(job.model)
        with contextlib.closing(Reference()) as reference:
            outline = Outline(job.model)
            recipe = Recipe("tensorrt" if job.options.backend == "tensorrt" else "onnxruntime")
            if job.earlier:
                recipe = msgspec.convert(job.earlier.recipe, Recipe)
            shared = (job, reporter, reference, outline, announce, list[Prober]())
            result = _build_on(recipe, *shared)
            if result.error and may_fall_back(job):
                reporter.log(SECOND_TRY)
                return after_fallback(result, _build_on(Recipe("onnxruntime"), *shared))
            return result
    except Refusal as refused:
        reporter.log(str(refused))
        return BuildResult(str(refused), refused.findings)


def _build_on(
    recipe: Recipe,
    job: BuildJob,
    reporter: Reporter,
    reference: Reference,
    outline: Outline,
    announce: Callable[[Event], None],
    probers: list[Prober],
) -> BuildResult:
    try:
        # A recheck compiles nothing, so it needs no TensorRT.
        compiler = open_compiler(
            "onnxruntime" if job.recheck else recipe.backend, job.config, reporter
        )
    except (ImportError, LoadError, DeviceError) as error:
        findings = [_unusable_runtime(recipe.backend, error)]
        return BuildResult(summarize(findings), findings)
    build = BuildContext(
        job, reporter, reference, compiler, recipe, outline, announce, probers=probers
    )
    try:
        return recheck(build, job.recheck) if job.recheck else _run_steps(build, outline)
    except Refusal as refused:
        build.note(*refused.findings)
    except (LoadError, DeviceError) as error:
        build.note(_unusable_runtime(recipe.backend, error))
    except MemoryError as error:
        message = f"The build ran out of memory. {error}".strip()
        build.note(Finding("error", "out_of_memory", message, LESS_MEMORY))
    except Exception as error:  # An upload can break any assumption of the tools that read it.
        reporter.log(traceback.format_exc())
        message = f"The build met something unexpected in the model: {error!r:.300}"
        fix = "Check the model with onnx.checker.check_model. If it passes, report the build's log."
        build.note(Finding("error", "internal_error", message, fix))
    # A rewrite of a model that was then refused repaired nothing.
    findings = [replace(finding, repaired=False) for finding in build.findings]
    findings.sort(key=lambda finding: finding.severity != "error")
    summary = summarize(findings)
    fault = Fault(build.suspect, compiler.target, findings[0]) if build.suspect else None
    return BuildResult(
        summary,
        findings,
        compiler.target,
        build.signature,
        build.verification,
        fault=fault,
        onnxruntime_may_load=build.onnxruntime_may_load,
    )


def _run_steps(build: BuildContext, outline: Outline) -> BuildResult:
    _check_options(build)
    if source := build.job.refit:
        subject = examine(build, outline)
        _settle_outputs(build, subject)
        graph = refit(build, subject, source)
        reference = verify(build, subject, source.signature.profiles, source.signature.outputs)
    else:
        subject = _check(build, outline)
        read_lengths_from_shapes(build, subject)
        compilation = compile_or_repair(build, subject)
        refuse_sizes_from_values(build, subject)
        reference = verify_compiled(build, subject, compilation)
        require_sample_accepted(build, subject)
        note_chosen_sizes(build, subject)
        graph = compilation.compiled
    packed = _pack(outline if graph == outline.path else Outline(graph), build.job.work_dir)
    build.reporter.progress("verify", 1.0)
    build.reporter.log(f"Built an engine of {build.engine.stat().st_size} bytes")
    return BuildResult(
        findings=build.findings,
        target=build.compiler.target,
        signature=build.signature,
        verification=build.verification,
        engine=build.engine,
        onnx=packed,
        reference=reference,
        speed=build.speed,
        recipe=msgspec.json.decode(msgspec.json.encode(build.recipe)),
    )


def _check(build: BuildContext, outline: Outline) -> Subject:
    try:
        subject = examine(build, outline)
        build.reporter.progress("check", 0.4)
        build.reporter.log("Checking the profiles against the model")
        settle_profiles(build, subject)
        _settle_outputs(build, subject)
    except Refusal as refused:
        more = other_causes(build, outline) if build.backend == "tensorrt" else []
        # A complaint that no rule knows is most likely an echo of the refusal.
        more = [one for one in more if one.code not in ("build_failed", "invalid_graph")]
        raise Refusal(*refused.findings, *more) from None
    return subject


def _settle_outputs(build: BuildContext, subject: Subject) -> None:
    check_states(build, subject)
    if not build.task.reads_labels:
        match_labels(build, subject)
    build.task.settle(subject)
    adopt_prepared_sample(build, subject)


def _check_options(build: BuildContext) -> None:
    job = build.job
    if job.options.precision == "int8" and not job.has_real_inputs:
        raise refusal(
            "sample_required",
            "precision=int8 calibrates on real inputs, and the upload has no sample.",
            advise(
                "Add a few hundred typical rows, saved with numpy.savez: {}", sample="@inputs.npz"
            ),
        )
    if (job.options.refit or job.refit) and not build.can_run:
        raise refusal(
            "refit_needs_gpu",
            "TensorRT can build or refit a refittable engine only on a GPU, and this host has "
            "none that it can drive.",
            joined(
                "Build on a host with a GPU, or drop refit.",
                offer("Or use {}.", backend="onnxruntime"),
            ),
        )


def _pack(graph: Outline, work_dir: Path) -> Path:
    if not graph.weight_files:
        return graph.path
    pack(graph.path, graph.weight_files, work_dir / "compiled")
    return work_dir / "compiled"


def _unusable_runtime(backend: Backend, error: Exception) -> Finding:
    fix = "See GET /system for this host's runtimes."
    if isinstance(error, ImportError):
        fix = "Install it: pip install 'enginesmith[tensorrt]', or 'enginesmith[rtx]' with no GPU."
    return Finding("error", "runtime_failed", f"The {backend} runtime failed: {error}", fix)
