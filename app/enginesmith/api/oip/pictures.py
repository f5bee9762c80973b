"""A BYTES tensor for an image input: one picture file in each element."""

from dataclasses import replace
from typing import Any

from enginesmith.api.codecs.tensor_input import MAX_STRINGS, from_values, reshape
from enginesmith.core.errors import InvalidInput
from enginesmith.core.tensor_bytes import unpack_strings
from enginesmith.core.tensors import Shape, TensorSpec
from enginesmith.tasks.pictures.serve.decoding import PictureFile, is_picture


def picture_files(data: Any, shape: Shape, spec: TensorSpec) -> list[PictureFile]:
    """`data` is the tensor's binary form, or its JSON, whose strings are base64."""
    if not shape or shape[1:] not in ((), (1,)) or not 0 < shape[0] <= MAX_STRINGS:
        message = f"Input '{spec.name}' takes picture files as BYTES of shape [N] or [N, 1]."
        raise InvalidInput(message, "invalid_shape", input=spec.name)
    if not isinstance(data, bytes):
        strings = replace(spec, datatype="BYTES")
        return list(reshape(from_values(data, strings), shape, strings).flat)
    try:
        files = unpack_strings(shape[0], data)
    except ValueError as error:
        message = f"Input '{spec.name}' needs each file after its length, but {error}."
        raise InvalidInput(message, "invalid_binary_data", input=spec.name) from None
    # Clients that were written for JSON send base64 here too.
    return [one.decode() if one.isascii() and not is_picture(one) else one for one in files]
