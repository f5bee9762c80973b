"""The first step of a build: what the model takes, and a reference that runs it."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from onnx import ModelProto, TensorProto

from enginesmith.backends.interface import CompileError, RunError
from enginesmith.backends.messages import without_noise
from enginesmith.builder.steps.check.example_sample import tensor_sample
from enginesmith.builder.steps.check.interface import with_plain_interface
from enginesmith.builder.steps.check.switches import with_fixed_switches
from enginesmith.builder.steps.context import BuildContext
from enginesmith.core.defaults import with_lone_array_named
from enginesmith.core.findings import Finding
from enginesmith.core.fixes import advise, offer
from enginesmith.core.tensors import FREE, Arrays, TensorSpec
from enginesmith.doctor.diagnosis.boundary import (
    boundary_errors,
    declare_ranks,
    declared_inputs,
    input_specs,
)
from enginesmith.doctor.diagnosis.input_uses import (
    cache_axis,
    compared_value,
    decides_amount_of_work,
    longest_sets_shapes,
    required_rank,
    required_sizes,
    uncounted_value,
)
from enginesmith.doctor.diagnosis.wiring import wiring_errors
from enginesmith.doctor.graph.attention_masks import masks_of_one_row, repeat_for_each_query
from enginesmith.doctor.graph.outline import Outline, edited_copy, shape_of, type_name, with_outputs
from enginesmith.doctor.graph.sample_file import read_sample
from enginesmith.doctor.profiles.inputs import fit_sample, is_mask
from enginesmith.doctor.profiles.space import Clues, Space
from enginesmith.doctor.profiles.stated_profiles import (
    can_range_values,
    valued_inputs,
    values_needed,
)
from enginesmith.doctor.profiles.texts import likely_texts
from enginesmith.doctor.proofs.reference import FixedBatch
from enginesmith.doctor.proofs.stand_in import compute_in_float32, drop_accuracy_levels
from enginesmith.doctor.proofs.tolerances import graph_precision, output_rules
from enginesmith.doctor.refusal import Refusal, refusal
from enginesmith.doctor.subject import Subject

_IR_TOO_NEW = re.compile(r"max supported IR version: (\d+)")
# The accuracy level at which ONNX Runtime quantizes the input of a MatMulNBits.
_ROUNDS_TO_INT8 = 4


def examine(build: BuildContext, outline: Outline) -> Subject:
    outline = with_plain_interface(build, outline)
    if errors := boundary_errors(outline, build.backend) + wiring_errors(outline):
        raise Refusal(*errors)
    sample = read_sample(build.job.sample) if build.job.sample else tensor_sample(build, outline)
    outline = _with_full_masks(build, _with_ranks(build, outline, sample))
    outline = build.task.adapt_upload(outline, build.defaults)
    graph, no_reference = _loadable(build, outline)
    rules = output_rules(outline)
    precision = graph_precision(outline)
    accuracy_levels = {node.integer("accuracy_level", 0) for node in outline.nodes}
    if _ROUNDS_TO_INT8 in accuracy_levels and build.backend == "onnxruntime":
        precision = "int8"
    original = graph
    if no_reference and (stand_in := _stand_in(build, graph, outline)):
        original, no_reference = stand_in, None
        graph = stand_in if build.backend == "onnxruntime" else graph
    build.onnxruntime_may_load = not no_reference
    if not no_reference:
        if any(accuracy_levels) and build.backend == "tensorrt":
            original = edited_copy(original, build.job.work_dir, drop_accuracy_levels)
        # Indices are judged by the scores that they pick, so the reference returns those too.
        scores = {rule.scores for rule in rules.values() if rule.scores} - set(rules)
        original = with_outputs(original, build.job.work_dir, scores)

    recipe = build.recipe
    if not build.job.earlier:
        recipe.inputs = input_specs(outline, build.defaults)
        if build.job.options.dynamic_batch:
            graph = _free_batch(build, graph)
        recipe.inputs = _mark_shape_tensors(build, graph, recipe.inputs)
        recipe.valued = sorted(_valued(build, recipe.inputs, sample is not None))
    options = replace(build.job.options, profiles=build.task.declare_inputs(outline))
    build.job = replace(build.job, options=options)
    clues = {spec.name: _clues(build, outline, spec) for spec in recipe.inputs}
    space = Space(recipe.inputs, recipe.valued, clues)
    if recipe.structure:
        space.adopt(recipe.structure)
    graph = with_fixed_switches(build, outline, graph, space, sample)
    prober = build.task.open_prober(build.reference, original, space, _fitted(build, sample, space))
    prober.style, prober.rows = recipe.style, recipe.rows
    if build.probers:
        prober.take_results(build.probers.pop())
    build.probers.append(prober)
    _note_float64(build, outline)
    return Subject(outline, graph, prober, rules, precision, no_reference)


def _fitted(build: BuildContext, sample: Arrays | None, space: Space) -> Arrays | None:
    if not sample:
        return None
    required = [spec.name for spec in space.specs if not spec.optional]
    sample = with_lone_array_named(sample, required)
    return fit_sample(build.task.adapt_sample(sample), space)


def _clues(build: BuildContext, outline: Outline, spec: TensorSpec) -> Clues:
    name, rank, compared = spec.name, len(spec.shape), None
    if spec.shape in ((), (1,)) and not spec.is_shape_tensor:
        compared = 1 if spec.datatype == "BOOL" else compared_value(outline, name)
    texts = likely_texts(outline, name) if spec.datatype == "BYTES" else []
    sizes, cache = required_sizes(outline, name, rank), cache_axis(outline, name, rank)
    sets_length = spec.dtype.kind == "f" and decides_amount_of_work(outline, name)
    holds_lengths = spec.dtype.kind in "iu" and longest_sets_shapes(outline, name)
    default = build.defaults.get(name)
    is_tokens = rank == 2 and (spec.bounds or is_mask(spec))
    uncounted = uncounted_value(outline, name) if is_tokens else None
    return Clues(sizes, cache, compared, texts, default, sets_length, holds_lengths, uncounted)


def _with_ranks(build: BuildContext, outline: Outline, sample: Arrays | None) -> Outline:
    ranks = build.recipe.ranks
    for name in (v.name for v in declared_inputs(outline.model) if shape_of(v.type) is None):
        known = [ranks.get(name)]
        known += (len(p[name].min) for p in build.job.options.profiles.values() if name in p)
        known += [sample[name].ndim] if sample and name in sample else []
        rank = next((r for r in (*known, required_rank(outline, name)) if r is not None), None)
        if rank is None:
            message = f"Input '{name}' declares no shape, not even a number of dimensions."
            fix = advise(
                "Give it one in a profile, as in {}, or a sample.", opt_shapes=f"{name}:1x3x224x224"
            )
            raise refusal("input_without_rank", message, fix, input=name)
        ranks[name] = rank
        message = f"Input '{name}' declares no shape. It was taken to have {rank} dimensions."
        build.note(Finding("warning", "input_without_rank", message, input=name))
    if not ranks:
        return outline
    return Outline(edited_copy(outline.path, build.job.work_dir, lambda m: declare_ranks(m, ranks)))


def _with_full_masks(build: BuildContext, outline: Outline) -> Outline:
    if not (masks := masks_of_one_row(outline)):
        return outline
    build.reporter.log("Repeating the masks of Attention for each query, as ONNX Runtime needs")
    work_dir = build.job.work_dir
    return Outline(
        edited_copy(outline.path, work_dir, lambda m: repeat_for_each_query(m.graph, masks))
    )


def _loadable(build: BuildContext, outline: Outline) -> tuple[Path, str | None]:
    """Returns the graph, at an IR version that ONNX Runtime reads, and why it fails to load if it
    does."""
    build.reference.model_bytes = outline.bytes
    graph = outline.path
    while True:
        try:
            build.reference.load(graph)
        except RunError as error:
            newest = _IR_TOO_NEW.search(str(error))
            if newest is None or graph != outline.path:
                return graph, without_noise(str(error))
        else:
            return graph, None
        lowered = ModelProto(ir_version=int(newest[1]))
        graph = edited_copy(graph, build.job.work_dir, lambda m: m.MergeFrom(lowered))  # noqa: B023
        message = (
            f"The file has IR version {outline.model.ir_version}, newer than ONNX Runtime reads. "
            f"A copy marked as version {lowered.ir_version} was used."
        )
        build.note(Finding("info", "ir_version_lowered", message))


def _stand_in(build: BuildContext, graph: Path, outline: Outline) -> Path | None:
    types = {TensorProto.BFLOAT16, TensorProto.FLOAT16} | (
        {TensorProto.DOUBLE} if build.backend == "tensorrt" else set()
    )
    found = types & outline.element_types()
    if not found:
        return None
    copy = edited_copy(graph, build.job.work_dir, lambda model: compute_in_float32(model, found))
    try:
        build.reference.load(copy)
    except RunError:
        return None
    kinds = " and ".join(map(type_name, sorted(found)))
    message = f"ONNX Runtime cannot load this model's {kinds} parts, so it runs them in float32."
    build.note(Finding("info", "reference_in_float32", message))
    return copy


def _free_batch(build: BuildContext, graph: Path) -> Path:
    from enginesmith.doctor.repairs import free_batch

    recipe = build.recipe
    if any(spec.shape[:1] == (FREE,) for spec in recipe.inputs):
        build.reporter.log("The batch size is free already.")
        return graph
    freed = free_batch(graph, build.job.work_dir)
    if freed.failure:
        raise Refusal(*freed.findings)
    specs = {spec.name: spec for spec in input_specs(Outline(freed.model))}
    changed = [spec for spec in recipe.inputs if specs[spec.name].shape != spec.shape]
    if not changed:
        raise batch_not_freed("its inputs share no first axis that could be a batch.")
    build.note(*freed.findings)
    recipe.repairs += freed.steps
    recipe.rows = FixedBatch(changed[0].shape[0], [spec.name for spec in changed])
    recipe.inputs = [
        replace(spec, shape=specs[spec.name].shape, dim_names=specs[spec.name].dim_names)
        for spec in recipe.inputs
    ]
    return freed.model


def batch_not_freed(reason: str) -> Refusal:
    return refusal(
        "batch_not_freed",
        f"The batch size cannot be freed: {reason}",
        "Drop dynamic_batch, or export the model with a dynamic first axis: "
        "torch.onnx.export(..., dynamic_shapes=({0: 'batch'},)).",
    )


def _mark_shape_tensors(
    build: BuildContext, graph: Path, specs: list[TensorSpec]
) -> list[TensorSpec]:
    """Marks the shape tensors as TensorRT names them, if it can parse the graph yet."""
    if build.backend == "tensorrt" and any(len(spec.shape) <= 1 for spec in specs):
        with contextlib.suppress(CompileError):
            marked = {s.name for s in build.compiler.parse(graph).inputs if s.is_shape_tensor}
            return [replace(spec, is_shape_tensor=spec.name in marked) for spec in specs]
    return specs


def _valued(build: BuildContext, specs: Sequence[TensorSpec], has_sample: bool) -> set[str]:
    valued = valued_inputs(build.job.options, specs)
    lacking = [spec for spec in specs if spec.is_shape_tensor and spec.name not in valued]
    if build.backend != "tensorrt" or not lacking:
        return valued
    if not has_sample or build.job.options.profiles or not all(map(can_range_values, lacking)):
        raise Refusal(*values_needed(lacking, build.job.options))
    return valued | {spec.name for spec in lacking}


def _note_float64(build: BuildContext, outline: Outline) -> None:
    if build.backend == "tensorrt" and TensorProto.DOUBLE in outline.element_types():
        message = (
            "The model uses float64, which TensorRT computes as float32. Requests and replies "
            "keep their types, but have about 7 significant digits."
        )
        fix = offer("If you need double precision, use {}.", backend="onnxruntime")
        build.note(Finding("warning", "float64_narrowed", message, fix))
