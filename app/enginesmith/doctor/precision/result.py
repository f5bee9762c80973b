"""What lowering a graph's precision gives."""

from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir

from enginesmith.core.findings import Finding
from enginesmith.doctor.graph.editing import Type, nodes_of

_QUANTIZED_OPS = ("quantize", "qlinear", "integer", "nbits", "qgemm")
_HALVES = {Type.FLOAT16: "fp16", Type.BFLOAT16: "bf16"}


@dataclass(frozen=True)
class Choice:
    """A node whose precision was lowered. With `key` among those to keep, it is not."""

    key: str
    node: str
    op: str


@dataclass(frozen=True)
class Lowered:
    model: Path
    findings: list[Finding] = field(default_factory=list)
    # The nodes that stay in fp32 because of their values.
    kept: list[str] = field(default_factory=list)
    choices: list[Choice] = field(default_factory=list)


class PrecisionError(Exception):
    def __init__(self, finding: Finding) -> None:
        super().__init__(finding.message)
        self.finding = finding


def already_low(model: ir.Model, asked: str) -> Finding | None:
    """Such a graph states its own precision, layer by layer."""
    nodes = nodes_of(model)
    weights = {value for node in nodes for value in node.inputs if value is not None}
    sizes = dict.fromkeys((Type.FLOAT, *_HALVES), 0)
    for value in weights:
        tensor = ir.convenience.get_const_tensor(value)
        if tensor is not None and tensor.dtype in sizes:
            sizes[tensor.dtype] += tensor.size
    form = _HALVES.get(max(sizes, key=lambda dtype: sizes[dtype]))
    if any(word in node.op_type.lower() for node in nodes for word in _QUANTIZED_OPS):
        form = "quantized"
    return unchanged(form, asked) if form else None


def unchanged(form: str, asked: str) -> Finding:
    return Finding(
        "info" if form == asked or (form, asked) == ("quantized", "int8") else "warning",
        "precision_unchanged",
        f"The graph is already {form}, so precision={asked} left it as it is.",
        "Leave precision out, or upload the fp32 export.",
    )
