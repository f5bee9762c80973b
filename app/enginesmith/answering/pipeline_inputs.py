"""Reads a request's inputs for a pipeline, and a pipeline's arguments for a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from enginesmith.answering.tensor_input import cast
from enginesmith.core.errors import InvalidInput
from enginesmith.core.pipelines import FILE, Declaration
from enginesmith.core.signature import Signature, check_input_names
from enginesmith.core.tensors import Array, TensorSpec
from enginesmith.tasks.serving import ONLY_INPUT, AsSent, File, SentInput, only_input


@dataclass(slots=True)
class PassedInput(SentInput):
    """Holds what a pipeline has passed to a model."""

    value: AsSent

    def tensor(self, spec: TensorSpec, signature: Signature) -> Array:
        if not isinstance(self.value, np.ndarray):
            message = f"Input '{spec.name}' is a file, but the model expects {spec.datatype}."
            raise InvalidInput(message, "wrong_type", input=spec.name)
        return cast(self.value, spec)

    def files(self, name: str, are_expected: bool) -> Sequence[File] | None:
        if isinstance(self.value, np.ndarray):
            return None
        return self.value if isinstance(self.value, list) else [self.value]

    def strings(self, name: str) -> Any:
        value = self.value
        is_text = isinstance(value, np.ndarray) and (value.dtype.hasobject or not value.size)
        return np.asarray(value).tolist() if is_text else None

    def as_sent(self, name: str, are_files_expected: bool) -> AsSent:
        return self.value


def read_pipeline_inputs(
    inputs: Mapping[str, SentInput], signature: Signature
) -> dict[str, AsSent]:
    """Checks the inputs against the pipeline's INPUTS. With none, each is read as it was sent."""
    assert signature.pipeline is not None
    if ONLY_INPUT in inputs:
        inputs = {only_input(signature): inputs[ONLY_INPUT]}
    if (declared := signature.pipeline.inputs) is None:
        return {name: sent.as_sent(name, False) for name, sent in inputs.items()}
    check_input_names(signature, inputs)
    read: dict[str, AsSent] = {}
    for spec in signature.inputs:
        if (sent := inputs.get(name := spec.name)) is None:
            continue
        if declared[name].holds_files:
            read[name] = _read_files(name, sent, declared[name])
            continue
        read[name] = array = sent.tensor(spec, signature)
        if not declared[name].takes(array.shape):
            raise InvalidInput(
                f"Input '{name}' has shape {list(array.shape)}, but the pipeline expects "
                f"{list(spec.shape)}.",
                "wrong_rank" if array.ndim != len(spec.shape) else "shape_mismatch",
                input=name,
            )
    return read


def _read_files(name: str, sent: SentInput, declared: Declaration) -> bytes | list[bytes]:
    value = sent.as_sent(name, True)
    if isinstance(value, np.ndarray):
        message = f'Input \'{name}\' takes a file: -F {name}=@PATH, or {{"b64": "BASE64"}} in JSON.'
        raise InvalidInput(message, "wrong_type", input=name)
    files = value if isinstance(value, list) else [value]
    if declared.kind != FILE:
        return files
    if len(files) != 1:
        message = f"Input '{name}' takes one file, and has {len(files)}."
        raise InvalidInput(message, "invalid_shape", input=name)
    return files[0]
