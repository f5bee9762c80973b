"""An ONNX model and its external weights as one file: plain ONNX, or a zip above 2 GB.

Only packing imports the onnx package, so that a process that just runs models starts sooner.
"""

import shutil
import zipfile
from pathlib import Path

MODEL_NAME = "model.onnx"
# Protobuf cannot read a message of 2 GiB; this leaves room for the framing of the weights.
PLAIN_LIMIT = 2**31 - 2**24


def weight_files(model: Path) -> list[Path]:
    import onnx
    from onnx import external_data_helper as external

    graph = onnx.load(model, format="protobuf", load_external_data=False)
    tensors = filter(external.uses_external_data, external._get_all_tensors(graph))
    return sorted({model.parent / external.ExternalDataInfo(one).location for one in tensors})


def pack(model: Path, weights: list[Path], packed: Path, plain_limit: int = PLAIN_LIMIT) -> None:
    """Writes one file. `weights` are the model's external files, which lie under its folder."""
    import onnx

    if not weights:
        shutil.copyfile(model, packed)
    elif sum(path.stat().st_size for path in (model, *weights)) < plain_limit:
        packed.write_bytes(onnx.load(model, format="protobuf").SerializeToString())
    else:
        with zipfile.ZipFile(packed, "w") as archive:
            archive.write(model, MODEL_NAME)
            for path in weights:
                archive.write(path, path.relative_to(model.parent))


def unpack(packed: Path, folder: Path) -> Path:
    """Returns the path of the model: `packed` itself, or a file in `folder`."""
    with packed.open("rb") as file:
        if file.read(4) != b"PK\x03\x04":
            return packed
    with zipfile.ZipFile(packed) as archive:
        archive.extractall(folder)
    return folder / MODEL_NAME
