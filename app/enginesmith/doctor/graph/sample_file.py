"""Reads the `sample` upload: a plain .npz of numbers or strings."""

import math
import zipfile
import zlib
from pathlib import Path
from tokenize import TokenError

import numpy as np

from enginesmith.core.tensors import Arrays
from enginesmith.doctor.refusal import Refusal, refusal

MAX_SAMPLE_BYTES = 2 * 2**30
MAX_SAMPLE_ARRAYS = 1024
SAVE_HINT = "Save real inputs under the model's input names: numpy.savez('sample.npz', NAME=array)."

_UNREADABLE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, RuntimeError)


def check_sample(path: Path) -> None:
    """Reads only the headers."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            if not 0 < len(members) <= MAX_SAMPLE_ARRAYS:
                raise _invalid(f"it has {len(members)} arrays, not 1 to {MAX_SAMPLE_ARRAYS}")
            if (size := sum(member.file_size for member in members)) > MAX_SAMPLE_BYTES:
                message = f"The sample unpacks to {size} bytes; the limit is {MAX_SAMPLE_BYTES}."
                raise refusal("sample_too_large", message, "A few hundred rows are enough.")
            for member in members:
                _check_member(archive, member)
    except (*_UNREADABLE, TokenError) as error:
        raise _invalid(f"it is not a NumPy .npz file ({str(error)[:200]})") from None


def read_sample(path: Path) -> Arrays:
    check_sample(path)
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            return {name: archive[name] for name in archive.files}
    except _UNREADABLE as error:
        raise _invalid(f"it is damaged ({str(error)[:200]})") from None


def _check_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> None:
    name = member.filename[:200]
    if not member.filename.endswith(".npy"):
        raise _invalid(f"it is a zip archive that holds '{name}', not a NumPy .npz file")
    with archive.open(member) as file:
        if np.lib.format.read_magic(file) == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(file)
        if dtype.hasobject:
            raise _invalid(f"'{name}' holds pickled objects, which are never loaded")
        if dtype.kind not in "biufU" or not dtype.itemsize:
            raise _invalid(f"'{name}' holds {dtype}, not numbers or str")
        if math.prod(shape) * dtype.itemsize > member.file_size - file.tell():
            raise _invalid(f"'{name}' is truncated")


def _invalid(problem: str) -> Refusal:
    return refusal("sample_invalid", f"The sample cannot be used: {problem}.", SAVE_HINT)
