"""Deals with inputs whose values set a size on the GPU. RTX compiles that, and cannot run it."""

from pathlib import Path

import numpy as np

from enginesmith.backends.interface import RunError
from enginesmith.builder.steps.compile.proof import prove
from enginesmith.builder.steps.context import BuildContext
from enginesmith.core.findings import Finding
from enginesmith.core.fixes import joined
from enginesmith.doctor.diagnosis.causes import FALLBACK
from enginesmith.doctor.diagnosis.input_uses import sets_shapes_by_any_arithmetic
from enginesmith.doctor.graph.outline import Outline, edited_copy
from enginesmith.doctor.profiles.inputs import padded_place
from enginesmith.doctor.profiles.space import Sizes, resized
from enginesmith.doctor.refusal import refusal
from enginesmith.doctor.subject import Subject

_ROWS = 3


def read_lengths_from_shapes(build: BuildContext, subject: Subject) -> None:
    """Replaces `lengths.max()` with the padded length, where runs show that they must be equal."""
    space, base = subject.prober.space, build.recipe.base
    if build.backend != "tensorrt" or base is None:
        return
    for name in sorted(space.row_lengths - space.valued) if space.of_role("length") else ():
        axis = space.axes[padded_place(space, name)]
        axes = {name: (axis.input, axis.index)}
        graph = with_lengths_from_shapes(build, subject.graph, axes)
        if prove(build, subject, graph, False) or not _holds_when_ragged(
            subject, graph, base, name
        ):
            continue
        subject.graph = graph
        build.recipe.padded_axes |= axes
        message = (
            f"The model takes a size from the largest value of '{name}', and runs only if that "
            f"matches axis {axis.index} of '{axis.input}'. So the engine takes it from that axis."
        )
        build.note(Finding("info", "length_from_shape", message, input=name))


def with_lengths_from_shapes(
    build: BuildContext, graph: Path, axes: dict[str, tuple[str, int]]
) -> Path:
    from enginesmith.doctor.repairs.longest import read_longest_from_shape

    return edited_copy(graph, build.job.work_dir, lambda m: read_longest_from_shape(m, axes))


def refuse_sizes_from_values(build: BuildContext, subject: Subject) -> None:
    """Refuses a graph that has compiled, though a size in it still comes from an input's values."""
    space = subject.prober.space
    if build.compiler.target.name != "tensorrt-rtx":
        return
    names = [spec.name for spec in space.specs if spec.name not in space.valued]
    names = [name for name in names if sets_shapes_by_any_arithmetic(subject.outline, name)]
    repaired = Outline(subject.graph) if names else subject.outline
    for name in (name for name in names if sets_shapes_by_any_arithmetic(repaired, name)):
        raise refusal(
            "data_dependent_shape",
            f"The values of input '{name}' set the size of a tensor in a way that TensorRT-RTX "
            "cannot work out before a run, so its engine would not run.",
            joined(
                "Take that size from a shape, as in x.shape[1], or from an integer input of fixed "
                "length, and export again.",
                FALLBACK,
            ),
            input=name,
        )


def _holds_when_ragged(subject: Subject, graph: Path, base: Sizes, name: str) -> bool:
    """Tells whether `graph` gives the original's answer for shorter rows, wherever it has one."""
    prober, space = subject.prober, subject.prober.space
    sizes = next(filter(prober.works, (resized(base, space.batch, _ROWS), base)))
    inputs, size = prober.inputs(sizes, 0), sizes[padded_place(space, name)]
    for longest in (size, size - 1, size * 2 // 3):
        counts = np.maximum(longest // np.arange(1, inputs[name].size + 1), 1)
        ragged = inputs | {name: counts.reshape(inputs[name].shape).astype(inputs[name].dtype)}
        try:
            wanted = prober.reference.run(prober.model, ragged, prober.rows)
        except RunError:
            continue
        try:
            found = prober.reference.run(graph, ragged, prober.rows)
        except RunError:
            return False
        if not all(
            array.shape == wanted[key].shape and np.allclose(array, wanted[key], equal_nan=True)
            for key, array in found.items()
        ):
            return False
    return True
