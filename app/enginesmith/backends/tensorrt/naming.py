"""TensorRT's names and types, and the graph's own."""

from collections.abc import Collection
from typing import Any

# trt.nptype raises for BF16.
_DATATYPES = {"FLOAT": "FP32", "HALF": "FP16"} | {
    name: name for name in ("BF16", "BOOL", "UINT8", "INT8", "INT32", "INT64")
}


def datatype_of(dtype: Any) -> str | None:
    """None for the 4- and 8-bit floats and INT4, which no request can carry."""
    return _DATATYPES.get(dtype.name)


def graph_name(input_name: str, output_names: Collection[str]) -> str:
    """The parser renames an input that is also an output to __NAME."""
    plain = input_name.removeprefix("__")
    return plain if plain in output_names else input_name
