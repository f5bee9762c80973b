"""The smallest model that still fails, with all that it takes to see that, as one zip."""

import io
import json
import zipfile
from pathlib import Path

import numpy as np

from enginesmith.core.tensors import DTYPES, Arrays
from enginesmith.doctor.graph.editing import label
from enginesmith.doctor.reduction.cuts import Cut
from enginesmith.doctor.reduction.judges import Evidence


def write_reproducer(path: Path, cut: Cut, evidence: Evidence, runtime: str, flags: str) -> None:
    profiles = {
        profile.name: {
            name: {"min": bounds.min, "opt": bounds.opt, "max": bounds.max}
            | ({"values": True} if bounds.values else {})
            for name, bounds in profile.inputs.items()
        }
        for profile in cut.profiles
        if profile.inputs
    }
    flags += " --profiles @profiles.json" * bool(profiles)
    flags += " --sample inputs.npz" * bool(evidence.expected)
    nodes = "".join(f"  {node.op_type} {label(node)}\n" for node in cut.part.nodes[-50:])
    readme = (
        f"model.onnx fails on {runtime}. {evidence.what_happens}\n\nIts last nodes:\n{nodes}\n"
        "The runtime got it exactly so. This command may repair it first:\n"
        f"  enginesmith check model.onnx {flags}\n"
    )
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("README.txt", readme)
        archive.writestr("profiles.json", json.dumps(profiles))
        for file in cut.model.parent.glob(f"{cut.model.name}*"):
            archive.write(file, file.name)
        for name, arrays in (("inputs.npz", cut.inputs), ("expected.npz", evidence.expected)):
            if arrays:
                archive.writestr(name, _npz(arrays))


def _npz(arrays: Arrays) -> bytes:
    """By hand, as numpy.savez takes some names for its own options."""
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                # The .npy format has no bfloat16.
                np.save(file, array.astype(np.float32) if array.dtype == DTYPES["BF16"] else array)
    return stream.getvalue()
