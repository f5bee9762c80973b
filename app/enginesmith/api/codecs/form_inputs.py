"""The files of an inference form, by input: .npy for any input, pictures for an image input."""

from enginesmith.api.codecs.tensor_input import NPY_MAGIC, from_npy
from enginesmith.api.inference.validation import check_input_names
from enginesmith.core.errors import InvalidInput
from enginesmith.core.signature import Signature
from enginesmith.core.tensors import Array, Arrays, TensorSpec
from enginesmith.tasks.pictures.serve.decoding import is_picture
from enginesmith.tasks.pictures.serve.inputs import Pictures, not_an_image

Files = dict[str, list[bytearray]]


def read_files(files: Files, signature: Signature) -> tuple[Arrays, Pictures]:
    pictures = {
        name: parts for name, parts in files.items() if _are_pictures(name, parts, signature)
    }
    if len(pictures) == len(signature.images) == 1:
        (given,), (name,) = pictures, signature.images
        if name not in files and all(spec.name != given for spec in signature.inputs):
            files = {name if key == given else key: parts for key, parts in files.items()}
            pictures = {name: pictures[given]}
    for name in pictures.keys() - signature.images.keys():
        if not signature.images or any(spec.name == name for spec in signature.inputs):
            raise not_an_image(name, signature)
    check_input_names(signature, files)

    arrays = {}
    for spec in signature.inputs:
        if spec.name in files and spec.name not in pictures:
            if len(files[spec.name]) > 1:
                message = f"Input '{spec.name}' is given twice. Stack the rows in one array."
                raise InvalidInput(message, "invalid_form")
            read = _pixels if spec.name in signature.images else from_npy
            arrays[spec.name] = read(files[spec.name][0], spec)
    return arrays, dict(pictures)


def _pixels(data: bytearray, spec: TensorSpec) -> Array:
    """People send what the exported graph took, which the engine now computes by itself."""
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


def _are_pictures(name: str, parts: list[bytearray], signature: Signature) -> bool:
    """Where the model takes pictures, an unknown format is reported as a picture's."""
    if parts[0].startswith(NPY_MAGIC):
        return False
    takes_array = name not in signature.images and any(s.name == name for s in signature.inputs)
    return is_picture(parts[0]) or (bool(signature.images) and not takes_array)
