"""A request as a step of a sequence, whose state the runner keeps."""

import zlib
from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated

import numpy as np
from msgspec import Meta, ValidationError, convert

from enginesmith.core.errors import InvalidInput
from enginesmith.core.fixes import advise
from enginesmith.core.signature import Signature
from enginesmith.core.tensors import FREE, Arrays, TensorSpec
from enginesmith.ipc.routes import Route
from enginesmith.ipc.runner_messages import Step

SequenceId = Annotated[int, Meta(ge=0)] | Annotated[str, Meta(max_length=128)] | None


def read_step(sequence: object, starts: bool, ends: bool) -> Step | None:
    """Reads a request's step. As in Triton, 0 and the empty string stand for no sequence."""
    if not (sequence or starts or ends):
        return None
    try:
        name = str(convert(sequence or "", SequenceId)).strip()
    except ValidationError as error:
        raise InvalidInput(f"sequence_id: {error}.", "invalid_request") from None
    if name:
        return Step(name, starts, ends)
    if starts or ends:
        raise InvalidInput("sequence_start and sequence_end need a sequence_id.", "invalid_request")
    return None


def replica_hash(address: str) -> int:
    return zlib.crc32(address.encode())


def holder_among(addresses: Iterable[str], step: Step) -> str | None:
    """Finds the replica that has the sequence's state."""
    return next((one for one in addresses if replica_hash(one) == step.replica), None)


def lot_of(step: Step, live: Route, canary: Route) -> float:
    """Draws a lot from 0 to 1, to compare with the canary's share.

    A sequence under way stays on its side. Any other gets the same lot in every process.
    """
    if holder_among(live.addresses, step):
        return 1
    if holder_among(canary.addresses, step):
        return 0
    return int.from_bytes(step.name[-4:]) / 2**32


def for_steps(signature: Signature) -> Signature:
    """Makes the signature by which a step's inputs are read: its states are optional."""
    if not signature.states:
        raise InvalidInput(
            advise(
                "This model keeps no state. Upload it with {}, or drop sequence_id.",
                state="INPUT=OUTPUT",
            ),
            "unsupported_parameter",
        )
    inputs = [
        replace(s, optional=s.optional or s.name in signature.states) for s in signature.inputs
    ]
    return replace(signature, inputs=inputs)


def with_states(signature: Signature, given: Arrays, step: Step) -> Arrays:
    """Adds zeros for each state that is not sent and has no stored default."""
    if not step.starts and (sent := sorted(given.keys() & signature.states)):
        message = f"The service holds '{sent[0]}'. Send it only with sequence_start."
        raise InvalidInput(message, "unknown_input")
    sizes = {
        dimension: size
        for spec in signature.inputs
        if spec.name in given
        for dimension, size in zip(_dimensions(spec), given[spec.name].shape, strict=False)
        if dimension
    }
    filled = dict(given)
    for spec in signature.inputs:
        if spec.name in signature.states and spec.name not in given and not spec.optional:
            least = signature.profiles[0].inputs[spec.name].min
            axes = zip(spec.shape, _dimensions(spec), least, strict=True)
            shape = [sizes.get(name, low) if size == FREE else size for size, name, low in axes]
            filled[spec.name] = np.full(shape, "" if spec.dtype.hasobject else 0, spec.dtype)
    return filled


def _dimensions(spec: TensorSpec) -> list[str]:
    names = dict(enumerate(spec.dim_names)) | {spec.batch_axis: "the batch"}
    return [names.get(axis) or "" for axis in range(len(spec.shape))]
