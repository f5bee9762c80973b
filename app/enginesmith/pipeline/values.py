"""Turns what a pipeline's code returns, or passes to a model, into arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from enginesmith.answering.tensor_input import cast
from enginesmith.core.errors import InvalidInput
from enginesmith.core.names import quoted
from enginesmith.core.pipelines import Declaration, Pipeline
from enginesmith.core.tensors import DATATYPES, Array, Arrays

# A tensor, a file, or a list of files.
Value = Array | bytes | list[bytes]


class WrongResult(Exception):
    """What the pipeline gave cannot be a reply."""


def as_input(name: str, value: Any) -> Value:
    """Converts an argument of a model's call. Raises TypeError."""
    if not _is_name(name):
        raise TypeError(f"{name!r} cannot be the name of an input")
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    if isinstance(value, list | tuple) and value and isinstance(value[0], bytes | bytearray):
        return [bytes(memoryview(file)) for file in value]
    if (array := _as_array(value)) is None:
        raise TypeError(f"input '{name}' is no regular array of numbers or strings, and no file")
    return array


def as_outputs(result: object, pipeline: Pipeline) -> Arrays:
    """Converts what `infer` has returned or yielded."""
    if not (isinstance(result, Mapping) and all(map(_is_name, result))):
        verb = "yielded" if pipeline.streams else "returned"
        raise WrongResult(
            f"It {verb} a {type(result).__name__}, and not a dict of outputs by name."
        )
    outputs: Arrays = {}
    for name, value in result.items():
        if (array := _as_array(value)) is None:
            raise WrongResult(
                f"Its output '{name[:80]}' is no regular array of numbers or strings. Pad lists "
                "to one length, or make a JSON string of each item."
            )
        outputs[plain(name)] = array
    if (declared := pipeline.outputs) is None:
        return outputs
    if unknown := outputs.keys() - declared.keys():
        raise WrongResult(f"OUTPUTS does not declare its output {quoted(sorted(unknown))}.")
    missing = [name for name, one in declared.items() if name not in outputs and not one.optional]
    if missing and not pipeline.streams:
        raise WrongResult(f"It gave no output {quoted(missing)}, which OUTPUTS declares.")
    return {name: _as_declared(name, array, declared[name]) for name, array in outputs.items()}


def join_results(results: Sequence[Arrays], pipeline: Pipeline) -> Arrays:
    """Joins a stream's results along their first axis, for a client that takes one reply."""
    parts: dict[str, list[Array]] = {
        name: [] for name, one in (pipeline.outputs or {}).items() if not one.optional
    }
    for result in results:
        for name, array in result.items():
            parts.setdefault(name, []).append(np.atleast_1d(array))
    joined = {}
    for name, arrays in parts.items():
        # An empty list says nothing of its type, or of its other axes.
        arrays = [array for array in arrays if len(array)] or arrays[:1]
        if len({(array.shape[1:], array.dtype.hasobject) for array in arrays}) > 1:
            raise InvalidInput(
                f"The pipeline's results differ in the form of output '{name[:80]}', so they "
                "cannot be joined in one reply. Ask for a stream.",
                "invalid_request",
            )
        if arrays:
            joined[name] = np.concatenate(arrays)
        elif pipeline.outputs:
            joined[name] = _as_declared(name, np.empty(0), pipeline.outputs[name])
    return joined


def plain(name: str) -> str:
    """Converts a subclass of str, such as NumPy's, which no message can hold."""
    return str.__str__(name)


def _is_name(name: object) -> bool:
    return isinstance(name, str) and name.isprintable()


def _as_array(value: Any) -> Array | None:
    try:
        array = np.asarray(value)
    except ValueError:  # It is ragged.
        return None
    if array.dtype.kind in "UTO":
        # NumPy would make strings of the numbers in a mixed list.
        array = np.asarray(value, object)
        return array if all(isinstance(item, str) for item in array.flat) else None
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    return array if array.dtype in DATATYPES else None


def _as_declared(name: str, array: Array, declared: Declaration) -> Array:
    found = f"{DATATYPES[array.dtype]}{list(array.shape)}"
    if declared.shape and array.shape == (0,):
        array = np.empty((0, *(max(size, 0) for size in declared.shape[1:])), array.dtype)
    elif declared.shape and len(declared.shape) == 1:
        array = np.atleast_1d(array)
    try:
        if declared.takes(array.shape):
            return cast(array, declared.spec(name))
    except InvalidInput:
        found += " with values that would change"
    raise WrongResult(f"Its output '{name}' is {found}, but OUTPUTS declares {declared}.")
