"""Makes a sample of the examples' requests, for an upload that brings no other."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from enginesmith.answering.local import LocalModel, batches_of
from enginesmith.answering.tensor_input import from_json
from enginesmith.builder.steps.context import BuildContext
from enginesmith.builder.steps.verify.examples import guard_of
from enginesmith.core.errors import InvalidInput, ServiceError
from enginesmith.core.signature import Signature
from enginesmith.core.tensors import FREE, Array, Arrays, TensorSpec
from enginesmith.doctor.diagnosis.boundary import input_specs, output_types
from enginesmith.doctor.graph.outline import Outline
from enginesmith.doctor.profiles.agreement import axis_rules, described_inputs
from enginesmith.doctor.profiles.inputs import fit_sample
from enginesmith.doctor.refusal import refusal
from enginesmith.doctor.subject import Subject
from enginesmith.examples.file import read_examples
from enginesmith.examples.guard import Guard
from enginesmith.tasks.building import TaskBuild

_MOST_BYTES = 2**27


def tensor_sample(build: BuildContext, outline: Outline) -> Arrays | None:
    """Reads the examples of a model with no task. Their sizes then guide the choice of profiles."""
    if build.job.examples is None or type(build.task) is not TaskBuild:
        return None
    specs = input_specs(outline, build.defaults)
    batches = list(_tensors(build, specs))
    if not batches:
        return None
    # Sizes and values may depend on each other in unknown ways, so nothing is repeated to fit.
    usual, _ = Counter(map(_shapes, batches)).most_common(1)[0]
    batches = [batch for batch in batches if _shapes(batch) == usual]
    firsts = {(spec.shape[0], spec.dim_names[:1]) for spec in specs if len(spec.shape) > 1}
    has_rows = len(firsts) == 1 and all(len(spec.shape) != 1 for spec in specs)
    return _stacked(batches) if has_rows else batches[0]


def adopt_prepared_sample(build: BuildContext, subject: Subject) -> None:
    """Prepares the examples' texts or pictures, now that the task has settled how.

    A request that serving would refuse thus fails the build before anything compiles.
    """
    if (guard := guard_of(build.job)) is None or type(build.task) is TaskBuild:
        return
    batches = asyncio.run(_prepared(guard, _likely_signature(build, subject)))
    if batches and subject.prober.sample is None:
        sample = build.task.upload_inputs(_stacked(batches))
        subject.prober.use_sample(fit_sample(sample, subject.prober.space))


def _tensors(build: BuildContext, specs: Sequence[TensorSpec]) -> Iterator[Arrays]:
    """Passes over requests that the model would refuse. Running them will tell why."""
    assert build.job.examples is not None
    for example in read_examples(build.job.examples):
        sent = example.request.inputs
        with suppress(InvalidInput, KeyError):
            wanted = [spec for spec in specs if spec.name in sent or not spec.optional]
            arrays = {spec.name: from_json(sent[spec.name], spec) for spec in wanted}
            if all(_has_shape(arrays[spec.name], spec) for spec in wanted):
                yield arrays


def _has_shape(array: Array, spec: TensorSpec) -> bool:
    sizes = zip(array.shape[1:], spec.shape[1:], strict=False)
    return not spec.shape or (
        array.ndim == len(spec.shape) and all(fixed in (FREE, size) for size, fixed in sizes)
    )


def _shapes(batch: Arrays) -> tuple[object, ...]:
    return tuple((name, array.shape[1:]) for name, array in batch.items())


async def _prepared(guard: Guard, signature: Signature) -> list[Arrays]:
    model, size = LocalModel(signature, guard.fetch), 0
    batches: list[Arrays] = []
    for number, example in enumerate(read_examples(guard.examples), 1):
        try:
            prepared = await model.prepare(example.request)
        except ServiceError as error:
            message = f"{example.title(number)} is refused: {error}"
            raise refusal("example_differs", message, "Mend that request.") from None
        for batch in batches_of(prepared):
            fits = all(_has_shape(batch[s.name], s) for s in signature.inputs if s.name in batch)
            size += sum(array.nbytes for array in batch.values())
            if fits and (size <= _MOST_BYTES or not batches):
                batches.append(batch)
    return batches


def _likely_signature(build: BuildContext, subject: Subject) -> Signature:
    """Describes the engine as far as preparing a request needs, before there is one."""
    space, outline, noted = subject.prober.space, subject.outline, len(build.findings)
    profiles = [build.task.engine_profile(one.profile(space)) for one in build.recipe.profiles]
    outputs = [
        TensorSpec(name, datatype or "FP32", outline.shape(name) or (FREE,))
        for name, datatype in output_types(outline).items()
    ]
    inputs = described_inputs(space, build.recipe.misleading_axes)
    plain = Signature(inputs, outputs, profiles, axis_rules=axis_rules(space))
    signature = build.task.describe(plain, space)
    del build.findings[noted:]  # The engine's own signature will bring those that hold.
    return signature


def _stacked(batches: Sequence[Arrays]) -> Arrays:
    """Joins the rows of all batches. A shorter row is repeated until it is as long as any."""
    sample = {}
    for name, first in batches[0].items():
        arrays = [batch.get(name, first) for batch in batches]
        if first.ndim < 2 or not all(array.size for array in arrays):
            sample[name] = first
            continue
        largest = np.max([array.shape for array in arrays], axis=0)
        rows = (np.pad(one, _missing(one, largest), mode="wrap") for one in arrays)
        sample[name] = np.concatenate(list(rows))
    return sample


def _missing(array: Array, shape: Array) -> list[tuple[int, int]]:
    return [(0, 0), *((0, int(size)) for size in shape[1:] - array.shape[1:])]
