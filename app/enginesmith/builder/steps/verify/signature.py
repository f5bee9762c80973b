"""The names, types and shapes that an engine shows to its clients."""

from collections.abc import Container, Sequence

from enginesmith.builder.steps.context import BuildContext
from enginesmith.core.fixes import joined
from enginesmith.core.profiles import Profile
from enginesmith.core.signature import Signature, reading_revision_after
from enginesmith.core.tensor_bytes import StoredTensor
from enginesmith.core.tensors import DATATYPES, FREE, Shape, TensorSpec, fits
from enginesmith.doctor.diagnosis.boundary import output_types
from enginesmith.doctor.diagnosis.causes import FALLBACK
from enginesmith.doctor.diagnosis.metadata import metadata_literal
from enginesmith.doctor.graph.outline import Outline
from enginesmith.doctor.profiles.agreement import axis_rules, described_inputs
from enginesmith.doctor.refusal import refusal
from enginesmith.doctor.subject import Subject
from enginesmith.verification.cases import Case

_SIZED_BY_DATA = {"NonZero", "NonMaxSuppression", "Compress", "Unique"}


def plain_signature(
    build: BuildContext,
    subject: Subject,
    profiles: list[Profile],
    outputs: Sequence[TensorSpec],
    cases: Sequence[Case],
) -> Signature:
    """Describes the engine without what must follow the proofs: batching, and a task's outputs."""
    space = subject.prober.space
    specs = [] if build.task.own_outputs(outputs) else _outputs(build, subject, outputs, cases)
    defaults = {name: StoredTensor.of(array) for name, array in build.defaults.items()}
    reading = reading_revision_after(build.job.earlier_signature)
    signature = Signature(
        described_inputs(space, build.recipe.misleading_axes),
        specs,
        profiles,
        labels=build.labels,
        states=build.job.options.state,
        metadata=metadata_literal(build.upload.model),
        axis_rules=axis_rules(space),
        defaults=defaults,
        branches_on_data=_branches_on_data(subject.outline, build.recipe.fixed_values),
        has_data_dependent_sizes=_has_data_dependent_sizes(subject),
        fixed_values=build.recipe.fixed_values,
        reading_revision=reading,
        reading_checked=reading,
    )
    return build.task.describe(signature, space)


def _branches_on_data(outline: Outline, fixed: Container[str]) -> bool:
    data = outline.downstream(v.name for v in outline.model.graph.input if v.name not in fixed)
    return any(node.op == "If" and node.input(0) in data for node in outline.nodes)


def _has_data_dependent_sizes(subject: Subject) -> bool:
    def holds_one(outline: Outline) -> bool:
        return any(node.op in _SIZED_BY_DATA for node in outline.nodes)

    # A repair may have removed them.
    return holds_one(subject.outline) and holds_one(Outline(subject.graph))


def _outputs(
    build: BuildContext, subject: Subject, reported: Sequence[TensorSpec], cases: Sequence[Case]
) -> list[TensorSpec]:
    """Describes the outputs with the runtime's shapes, where the runs bear them out.

    Declared ones are often wrong.
    """
    by_name = {spec.name: spec for spec in reported}
    specs = []
    for name, datatype in output_types(subject.outline).items():
        if name not in by_name:
            message = f"The runtime dropped or renamed output '{name}'."
            raise refusal("wrong_output", message, "Give it an Identity node of its own.")
        seen = [case.outputs[name].shape for case in cases]
        shape = by_name[name].shape
        wrong = [one for one in seen if not fits(one, shape)]
        if wrong and build.backend == "tensorrt":
            raise refusal(
                "wrong_output",
                f"TensorRT gives output '{name}' the shape {list(shape)}, but the model "
                f"returns {list(wrong[0])}.",
                joined("Export it with that axis dynamic.", FALLBACK),
            )
        if wrong:
            shape = _widened(seen, (shape, subject.outline.shape(name)))
        if datatype is None:
            datatype = DATATYPES[cases[0].outputs[name].dtype] if cases else by_name[name].datatype
        specs.append(TensorSpec(name, datatype, shape))
    return specs


def _widened(seen: Sequence[Shape], claims: Sequence[Shape | None]) -> Shape:
    """Returns the first claim of the right rank, free wherever a run contradicts it."""
    rank = max(map(len, seen))
    claim = next((one for one in claims if one and len(one) == rank), (FREE,) * rank)
    return tuple(
        size if all(len(one) == rank and one[axis] == size for one in seen) else FREE
        for axis, size in enumerate(claim)
    )
