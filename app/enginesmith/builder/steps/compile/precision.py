"""The precision step of a build: which inputs the conversion gets to see."""

from typing import TYPE_CHECKING

from enginesmith.builder.steps.context import BuildContext
from enginesmith.core.fixes import joined, offer
from enginesmith.core.tensors import Arrays
from enginesmith.doctor.profiles.space import resized
from enginesmith.doctor.proofs.equality import proof_shapes
from enginesmith.doctor.refusal import Refusal, refusal
from enginesmith.doctor.subject import Subject

if TYPE_CHECKING:
    from enginesmith.doctor.precision import Lowered

CALIBRATION_ROWS = 512
_CALIBRATION_BATCH = 8
_RANGE_BATCHES = 4


def lower(build: BuildContext, subject: Subject, keep: list[str] | None = None) -> "Lowered":
    """Converts the graph to the build's precision.

    With `keep`, the `kept` of an earlier conversion, exactly those nodes stay in fp32.
    """
    build.phase("precision", f"Converting the graph to {build.job.options.precision}")
    lowered = convert(build, subject, keep)
    build.recipe.kept_in_fp32 = lowered.kept
    return lowered


def convert(build: BuildContext, subject: Subject, keep: list[str] | None) -> "Lowered":
    from enginesmith.doctor.precision import Lowered, PrecisionError, to_fp16, to_int8
    from enginesmith.doctor.precision.result import unchanged

    precision, recipe, work_dir = build.job.options.precision, build.recipe, build.job.work_dir
    if recipe.base is None:
        raise refusal(
            "precision_needs_reference",
            f"Converting to {precision} needs the ranges of the model's values, and ONNX Runtime "
            f"cannot run it: {subject.no_reference}",
            joined(
                f"Export the model in {precision} yourself.",
                offer("Or build it as it is, with {}.", precision="model"),
            ),
        )
    if subject.precision == "int8":
        # Not judged by `subject.graph`, in which a repair may have turned the steps into floats.
        return Lowered(subject.graph, [unchanged("quantized", precision)])
    batches = _sample_batches(build, subject)
    try:
        if precision == "int8":
            # fp16 is slow on a CPU.
            half = build.backend == "tensorrt"
            convolutions = build.compiler.has_int8_convolutions
            lowered = to_int8(subject.graph, batches, work_dir, keep, half, convolutions)
        else:
            shapes = proof_shapes(subject.prober, recipe.base, recipe.profiles, recipe.case_cap)
            cases = [subject.prober.inputs(sizes, seed) for seed, sizes in enumerate(shapes)]
            cases += batches[:_RANGE_BATCHES]
            lowered = to_fp16(subject.graph, cases, work_dir, keep)
    except PrecisionError as error:
        raise Refusal(error.finding) from None
    return lowered


def _sample_batches(build: BuildContext, subject: Subject) -> list[Arrays]:
    """Returns the sample's rows, in batches that the graph takes."""
    prober, space, base = subject.prober, subject.prober.space, build.recipe.base
    if prober.sample is None or base is None:
        return []
    sizes = space.sizes_of(prober.sample)
    if space.batch:
        rows = min(
            sizes[space.batch[0]],
            _CALIBRATION_BATCH,
            build.recipe.profiles[0].spans[space.batch[0]][2],
        )
        options = (resized(sizes, space.batch, n) for n in (rows, base[space.batch[0]]))
        sizes = next(filter(prober.works, options), base)
    elif not prober.works(sizes):
        sizes = base
    name, extent = max(space.extents(sizes).items(), key=lambda item: len(item[1]))
    if not extent or name in space.valued:
        return [prober.inputs(sizes, 0)]
    count = min(len(prober.sample[name]), CALIBRATION_ROWS)
    return [prober.inputs(sizes, seed) for seed in range(-(-count // extent[0]))]
