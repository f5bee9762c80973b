"""The tensors of an inference request, in JSON or binary. BYTES may hold text or picture files."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from enginesmith.answering.sent import is_picture
from enginesmith.answering.tensor_input import (
    MAX_STRINGS,
    any_shape,
    from_binary_strings,
    from_values,
    read_shape,
    reshape,
)
from enginesmith.api.oip.request import RequestInput, input_shape, malformed
from enginesmith.core.base64_files import from_base64
from enginesmith.core.errors import InvalidInput
from enginesmith.core.signature import Signature
from enginesmith.core.tensor_bytes import unpack_strings
from enginesmith.core.tensors import DTYPES, FREE, Array, Shape, TensorSpec
from enginesmith.tasks.serving import AsSent, File, SentInput


class DeclaredInput:
    """What a request's header says of one input."""

    __slots__ = ("data", "datatype", "layout", "name", "shape", "size")

    def __init__(self, tensor: RequestInput) -> None:
        self.name, self.datatype = tensor.name, tensor.datatype
        self.shape, self.data = tensor.shape, tensor.data
        # Of its binary data, if it has no `data`.
        self.size = tensor.parameters.binary_data_size if tensor.parameters else None
        if (self.size is None) == (tensor.data is None):
            name = tensor.name[:80]
            message = f"Input '{name}' needs either 'data' or 'parameters.binary_data_size'."
            raise InvalidInput(message, "invalid_tensor", input=name)
        # The model's input that it was last found to fit, with its shape and type as that.
        self.layout: tuple[TensorSpec, Shape, np.dtype[Any]] | None = None


@dataclass(slots=True)
class OipInput(SentInput):
    declared: DeclaredInput
    # Its part of the request's binary data, of the declared size.
    binary: Array | None

    def tensor(self, spec: TensorSpec, signature: Signature) -> Array:
        declared = self.declared
        if (layout := declared.layout) and layout[0] is spec:
            return np.ndarray(layout[1], layout[2], self.binary)
        if declared.datatype.upper() != spec.datatype:
            given = declared.datatype[:20]
            message = f"Input '{spec.name}' is {given}, but the model expects {spec.datatype}."
            raise InvalidInput(message, "wrong_type", input=spec.name)
        array = self._array(spec)
        if self.binary is not None and spec.datatype not in ("BYTES", "BOOL"):  # Those are copied.
            declared.layout = spec, array.shape, array.dtype
        return array

    def files(self, name: str, are_expected: bool) -> Sequence[File] | None:
        if not (are_expected and (spec := self._as_strings(name))):
            return None
        shape = read_shape(self.declared.shape, spec)
        if not shape or shape[1:] not in ((), (1,)) or not 0 < shape[0] <= MAX_STRINGS:
            message = f"Input '{name}' takes picture files as BYTES of shape [N] or [N, 1]."
            raise InvalidInput(message, "invalid_shape", input=name)
        if self.binary is None:
            return list(self._array(spec).flat)
        files = self._unpacked(name, shape[0])
        # Clients that were written for JSON send base64 here too.
        return [one.decode() if one.isascii() and not is_picture(one) else one for one in files]

    def strings(self, name: str) -> Any:
        spec = self._as_strings(name)
        if spec is None:
            return None
        array = self._array(spec)
        return array.tolist() if array.size else []

    def as_sent(self, name: str, are_files_expected: bool) -> AsSent:
        if (datatype := self.declared.datatype.upper()) not in DTYPES:
            message = f"Input '{name[:80]}' is {datatype[:20]}, which is no datatype."
            raise InvalidInput(message, "wrong_type", input=name[:80])
        spec = any_shape(name, datatype)
        if datatype != "BYTES":
            return self._array(spec)
        if self.binary is not None:
            files = self._unpacked(name, math.prod(read_shape(self.declared.shape, spec)))
            if are_files_expected or not all(map(_is_text, files)):
                return bytes(files[0]) if len(files) == 1 else list(map(bytes, files))
        elif are_files_expected:
            return [from_base64(f"Input '{name}'", text) for text in self._array(spec).flat]
        return self._array(spec)

    def _unpacked(self, name: str, count: int) -> list[bytes | bytearray]:
        assert self.binary is not None
        try:
            if count > MAX_STRINGS:
                raise ValueError(f"there may be {MAX_STRINGS} at most")
            return unpack_strings(count, self.binary.tobytes())
        except ValueError as error:
            message = f"Input '{name}' needs each file after its length, but {error}."
            raise InvalidInput(message, "invalid_binary_data", input=name) from None

    def _as_strings(self, name: str) -> TensorSpec | None:
        return TensorSpec(name, "BYTES", ()) if self.declared.datatype.upper() == "BYTES" else None

    def _array(self, spec: TensorSpec) -> Array:
        shape = read_shape(self.declared.shape, spec)
        if self.binary is None:
            return reshape(from_values(self.declared.data, spec), shape, spec)
        return _view(self.binary, shape, spec)


@dataclass(slots=True)
class RawInput(SentInput):
    """Holds a body that is one tensor and nothing else, so that its size must settle its shape."""

    body: Array

    def tensor(self, spec: TensorSpec, signature: Signature) -> Array:
        if spec.datatype == "BYTES":
            raise malformed("a raw body cannot hold strings. State their shape in JSON")
        shape, size = list(input_shape(spec, signature)), len(self.body)
        if signature.batches_first_axis and FREE in shape[1:]:
            shape[0] = 1
        if shape.count(FREE) > 1:
            problem = f"a raw body cannot settle the shape {list(spec.shape)}. State it in JSON"
            raise malformed(problem)
        if FREE in shape:
            step = -math.prod(shape) * spec.dtype.itemsize
            if not step or size % step:
                raise malformed(
                    f"input '{spec.name}', {spec.datatype} {list(spec.shape)}, needs a multiple of "
                    f"{step} bytes, but the body has {size}"
                )
            shape[shape.index(FREE)] = size // step
        return _view(self.body, tuple(shape), spec)

    def as_sent(self, name: str, are_files_expected: bool) -> AsSent:
        return self.body.tobytes()


def _is_text(data: bytes | bytearray) -> bool:
    try:
        data.decode()
    except UnicodeError:
        return False
    return True


def _view(data: Array, shape: Shape, spec: TensorSpec) -> Array:
    if spec.datatype == "BYTES":
        return from_binary_strings(data.tobytes(), shape, spec)
    if len(data) != (needed := math.prod(shape) * spec.dtype.itemsize):
        raise malformed(
            f"input '{spec.name}', {spec.datatype} {list(shape)}, needs {needed} bytes, "
            f"but has {len(data)}"
        )
    if spec.datatype == "BOOL":
        return data.astype(bool).reshape(shape)
    return np.ndarray(shape, spec.dtype, data)
