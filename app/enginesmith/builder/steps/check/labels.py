"""Finds the outputs that the uploaded labels name."""

from enginesmith.builder.steps.context import BuildContext
from enginesmith.core.labels import class_axis, read_labels
from enginesmith.core.tensors import Shape
from enginesmith.doctor.diagnosis.boundary import output_types
from enginesmith.doctor.refusal import refusal
from enginesmith.doctor.subject import Subject


def match_labels(build: BuildContext, subject: Subject) -> None:
    """Runs before anything compiles, so that a wrong file costs seconds."""
    if build.job.labels is None:
        return
    labels = read_labels(build.job.labels)
    counts = {
        name: shape[axis]
        for name, shape in _output_shapes(build, subject).items()
        if (axis := class_axis(shape)) is not None
    }
    named = {name: labels for name, count in counts.items() if count == len(labels)}
    if not named:
        has = ", ".join(f"'{name}' has {count}" for name, count in list(counts.items())[:8])
        fix = "Give one label for each index of an output's last axis, one on each line."
        if len(labels) + 1 in counts.values():
            fix += " Does the model have a background class, often the first?"
        elif len(labels) - 1 in counts.values():
            fix += " Does the file start with a heading, or a background class?"
        message = (
            f"The labels file has {len(labels)} labels, and no output has that many classes: "
            f"{has or 'none has a known size'}."
        )
        raise refusal("labels_mismatch", message, fix)
    build.labels |= named
    build.reporter.log(f"The {len(labels)} labels name the classes of {list(named)}")


def _output_shapes(build: BuildContext, subject: Subject) -> dict[str, Shape]:
    names, base = output_types(subject.outline), build.recipe.base
    if base is None or not subject.prober.works(base):
        return {name: subject.outline.shape(name) or () for name in names}
    return {name: subject.prober.case(base).outputs[name].shape for name in names}
