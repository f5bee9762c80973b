"""Gives the upload the inputs and outputs that clients will see, before anything else reads it."""

from onnx import ModelProto

from enginesmith.backends.interface import CompileError
from enginesmith.builder.steps.context import BuildContext
from enginesmith.core.findings import Finding
from enginesmith.core.fixes import Fix, joined, offer
from enginesmith.doctor.diagnosis.input_uses import sets_structure
from enginesmith.doctor.graph import scikit_learn
from enginesmith.doctor.graph.outline import Outline, edited_copy
from enginesmith.doctor.graph.stored_defaults import default_names, fix_own_sizes, take_defaults
from enginesmith.doctor.refusal import listed


def with_plain_interface(build: BuildContext, outline: Outline) -> Outline:
    """Sets the build's defaults, and the labels that the graph holds."""
    return _with_optional_inputs(build, _without_scikit_habits(build, outline))


def _without_scikit_habits(build: BuildContext, outline: Outline) -> Outline:
    zipmaps = scikit_learn.find_zipmaps(outline)
    normalizers = scikit_learn.english_normalizers(outline)
    if not zipmaps and not normalizers:
        return outline
    for name, zipmap in zipmaps.items():
        build.labels[name] = zipmap.classes
        message = (
            f"Output '{name}' was a list of maps, made by a ZipMap. It is now a tensor with a "
            f"column for each class, and has their names as its labels: {listed(zipmap.classes)}."
        )
        fix = "Ask for top_k to get the names in a reply."
        node = zipmap.node
        build.note(Finding("info", "zipmap_removed", message, fix, node.label, True, op=node.op))
    for node in normalizers:
        message = (
            f"Node '{node.label}' needs the locale en_US.UTF-8, which most servers lack. It now "
            f"uses {scikit_learn.PORTABLE_LOCALE}, which changes case in the same way."
        )
        build.note(Finding("info", "locale_replaced", message, None, node.label, True, op=node.op))

    def edit(model: ModelProto) -> None:
        scikit_learn.remove_zipmaps(model, zipmaps)
        scikit_learn.use_portable_locale(model, normalizers)

    return Outline(edited_copy(outline.path, build.job.work_dir, edit))


def _with_optional_inputs(build: BuildContext, outline: Outline) -> Outline:
    names = default_names(outline)
    if build.job.earlier:
        return _opened(build, outline, [spec.name for spec in build.recipe.inputs if spec.optional])
    if build.job.options.dynamic_batch:
        names = _apart_from_batch(build, outline, names)
    if build.backend != "tensorrt" or not names:
        return _opened(build, outline, names)
    # TensorRT builds shapes and axes into the engine, unless a profile gives their range.
    stated = _profiled(build)
    free = [name for name in names if name in stated or not sets_structure(outline, name)]
    opened = _opened(build, outline, free)
    if free and not _obstacles(build, opened) - stated <= _obstacles(build, outline):
        opened, build.defaults = outline, {}
    if fixed := [name for name in names if name not in build.defaults]:
        fix = joined(
            'For sizes, give the range in a profile, with "values": true.',
            offer("Or use {}.", backend="onnxruntime"),
        )
        _note_fixed(build, fixed, "TensorRT needs constants to build this graph", fix)
    return opened


def _apart_from_batch(build: BuildContext, outline: Outline, names: list[str]) -> list[str]:
    """Leaves out the inputs whose first axis only happens to have the size of the batch, as a gain
    [1]."""
    shapes = (outline.shape(value.name) or () for value in outline.model.graph.input)
    widest = max(shapes, key=len, default=())
    alike = [
        name
        for name in names
        if 0 < len(shape := outline.shape(name) or ()) < len(widest) and shape[0] == widest[0]
    ]
    if alike:
        fix = "Export the model with a free batch, and drop dynamic_batch."
        _note_fixed(build, alike, "dynamic_batch would take the first axis for the batch", fix)
    return [name for name in names if name not in alike]


def _note_fixed(build: BuildContext, names: list[str], reason: str, fix: Fix | str) -> None:
    message = f"Requests cannot send {listed(names)}, and get the stored default: {reason}."
    build.note(Finding("warning", "default_fixed", message, fix, input=names[0]))


def _opened(build: BuildContext, outline: Outline, names: list[str]) -> Outline:
    if not names:
        return outline

    def edit(model: ModelProto) -> None:
        build.defaults = take_defaults(model, names, outline.path.parent)
        fix_own_sizes(model, build.defaults, {*_profiled(build), *build.job.options.dims})

    return Outline(edited_copy(outline.path, build.job.work_dir, edit))


def _profiled(build: BuildContext) -> set[str]:
    return {name for ranges in build.job.options.profiles.values() for name in ranges}


def _obstacles(build: BuildContext, outline: Outline) -> set[str | None]:
    """Names the nodes that do not parse, or else the inputs that need a range of values."""
    try:
        inputs = build.compiler.parse(outline.path).inputs
    except CompileError as error:
        return {problem.node for problem in error.problems}
    return {spec.name for spec in inputs if spec.is_shape_tensor}
