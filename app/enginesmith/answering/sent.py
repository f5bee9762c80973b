"""The inputs of /infer, as a JSON body or a form brings them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from enginesmith.answering.tensor_input import (
    NPY_MAGIC,
    any_shape,
    from_json,
    from_npy,
    json_datatype,
    npy_datatype,
)
from enginesmith.core.base64_files import from_base64
from enginesmith.core.errors import InvalidInput
from enginesmith.core.signature import Signature
from enginesmith.core.tensors import Array, TensorSpec
from enginesmith.tasks.serving import AsSent, File, SentInput

_PICTURE = re.compile(rb"\xff\xd8\xff|\x89PNG|RIFF....WEBP|BM|GIF8|II\*\0|MM\0\*", re.DOTALL)


def is_picture(data: bytes | bytearray) -> bool:
    return _PICTURE.match(data) is not None


@dataclass(slots=True)
class JsonInput(SentInput):
    """Holds numbers or text in lists, or files as {"b64": ...}."""

    value: Any

    def tensor(self, spec: TensorSpec, signature: Signature) -> Array:
        return from_json(self.value, spec)

    def files(self, name: str, are_expected: bool) -> Sequence[File] | None:
        items = self.value if isinstance(self.value, list) and self.value else [self.value]
        is_meant = isinstance(items[0], dict) and "b64" in items[0]
        if not is_meant and not (are_expected and isinstance(items[0], str)):
            return None
        if not all(isinstance(one, dict) and isinstance(one.get("b64"), str) for one in items):
            message = (
                f'Input \'{name}\' takes a picture as {{"b64": "BASE64"}}, or a list of those.'
            )
            raise InvalidInput(message, "invalid_image", input=name)
        return [one["b64"] for one in items]

    def strings(self, name: str) -> Any:
        return self.value

    def as_sent(self, name: str, are_files_expected: bool) -> AsSent:
        is_list = isinstance(self.value, list)
        items = self.value if is_list else [self.value]
        texts = [one.get("b64") if isinstance(one, dict) else None for one in items]
        if (items or are_files_expected) and all(isinstance(text, str) for text in texts):
            files = [from_base64(f"Input '{name[:80]}'", str(text)) for text in texts]
            return files if is_list else files[0]
        return from_json(self.value, any_shape(name, json_datatype(self.value)))


@dataclass(slots=True)
class FormText(SentInput):
    """Holds a form's text field, which only a pipeline takes as an input."""

    text: str

    def tensor(self, spec: TensorSpec, signature: Signature) -> Array:
        if spec.datatype == "BYTES":
            declared = signature.pipeline and (signature.pipeline.inputs or {}).get(spec.name)
            return np.array([self.text] if declared and declared.shape else self.text, object)
        try:
            value = msgspec.json.decode(re.sub(r"^\.(?=\d+$)", "0.", self.text.lower()))
        except (msgspec.DecodeError, RecursionError):
            value = self.text
        return from_json(value, spec)

    def as_sent(self, name: str, are_files_expected: bool) -> AsSent:
        return np.array(self.text, object)


@dataclass(slots=True)
class FormInput(SentInput):
    """Holds the files of one name: a .npy file, or pictures."""

    may_have_any_name = True

    parts: list[bytearray]

    def tensor(self, spec: TensorSpec, signature: Signature) -> Array:
        if len(self.parts) > 1:
            message = f"Input '{spec.name}' is given twice. Stack the rows in one array."
            raise InvalidInput(message, "invalid_form")
        read = _read_pixels if spec.name in signature.images else from_npy
        return read(self.parts[0], spec)

    def files(self, name: str, are_expected: bool) -> Sequence[File] | None:
        if self.parts[0].startswith(NPY_MAGIC):
            return None
        return self.parts if are_expected or is_picture(self.parts[0]) else None

    def as_sent(self, name: str, are_files_expected: bool) -> AsSent:
        first, *others = self.parts
        if others:
            return list(map(bytes, self.parts))
        if are_files_expected or not first.startswith(NPY_MAGIC):
            return bytes(first)
        return from_npy(first, any_shape(name, npy_datatype(first)))


def _read_pixels(data: bytearray, spec: TensorSpec) -> Array:
    """Reads an image input's .npy. People often send what the graph took before its build."""
    hint = (
        f"Input '{spec.name}' takes a picture file, or uint8 pixels as [N, height, width, "
        f"channels]: {list(spec.shape)}. The engine does the normalisation."
    )
    try:
        array = from_npy(data, spec)
    except InvalidInput as error:
        raise InvalidInput(f"{error} {hint}", error.code, input=spec.name) from None
    if array.ndim == len(spec.shape) and array.shape[-1] != spec.shape[-1]:
        raise InvalidInput(hint, "shape_outside_profile", input=spec.name)
    return array
