"""Spells a graph's attributes as every release of TensorRT's parser reads them."""

import mmap
from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx

# Opset 20 renamed these modes. The parser of RTX 1.4 silently takes the new names for "nearest".
_GRID_SAMPLE_MODES = {b"linear": b"bilinear", b"cubic": b"bicubic"}


def respelled(path: Path) -> bytes | None:
    """Returns the file with its attributes respelled, or None if it needs no change.

    The result is for the parser alone, as it is no longer valid ONNX.
    """
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if content.find(b"GridSample") < 0:
            return None
    model = onnx.load(path, format="protobuf", load_external_data=False)
    bodies = [model.graph.node, *(function.node for function in model.functions)]
    modes = [mode for body in bodies for mode in _modes(body) if mode.s in _GRID_SAMPLE_MODES]
    for mode in modes:
        mode.s = _GRID_SAMPLE_MODES[mode.s]
    return model.SerializeToString() if modes else None


def _modes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.AttributeProto]:
    for node in nodes:
        for attribute in node.attribute:
            yield from _modes(attribute.g.node)
            if (node.op_type, attribute.name) == ("GridSample", "mode"):
                yield attribute
