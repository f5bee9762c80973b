"""Forms of single operators that TensorRT refuses and no repair mends, and what to write."""

import re
from dataclasses import replace

from enginesmith.core.fixes import joined
from enginesmith.doctor.diagnosis.causes import FALLBACK, Cause
from enginesmith.doctor.graph.outline import Node


def _form(message: str, fix: str) -> Cause:
    return Cause("unsupported_attribute", message, joined(fix, FALLBACK))


def _lacking(message: str, fix: str) -> Cause:
    return Cause("unsupported_operator", message, joined(fix, FALLBACK))


_TRAINING = Cause(
    "unsupported_attribute",
    "it was exported in training mode",
    "Call model.eval(), and export again.",
)
_ONLY_OVERWRITES = _form(
    "this TensorRT's scatter can only overwrite. A sum, product, maximum or minimum is repaired, "
    "but this one could not be",
    "Write a sum as one_hot(index, n).T @ values, and a mean as that sum divided by the counts.",
)
_NO_SCATTER_PLUGIN = replace(
    _ONLY_OVERWRITES, on_rtx="Standard TensorRT (enginesmith[tensorrt]) has a plugin for it."
)
_NO_VOLUMES = replace(
    _form("this TensorRT samples only 2-D pictures", "Move this step to the client."),
    on_rtx="Or install TensorRT-RTX 1.7 or later.",
)
_NO_ROI_PLUGIN = replace(
    _lacking(
        "this TensorRT has no plugin for it, and it can be replaced only if its number of samples "
        "is fixed",
        "Export with sampling_ratio=2.",
    ),
    on_rtx="Or use standard TensorRT (enginesmith[tensorrt]).",
)
# By operator: a pattern for the runtime's words, and their cause. The first that matches counts.
_REFUSED_FORMS = (
    ("BatchNormalization|Dropout", r"training_mode|[Tt]raining mode|than 1 outputs", _TRAINING),
    (
        "Attention",
        r"Attention|CausalMaskKind",
        _form(
            "TensorRT's attention kernels do not cover this form",
            "Export with opset_version=18, where attention is written as MatMul and Softmax.",
        ),
    ),
    (
        "MaxPool",
        r"than 1 outputs",
        _form(
            "TensorRT's pooling returns no indices, and these could not be computed apart",
            "Export with opset_version=18, storage_order=0 and no dilation, or with "
            "return_indices=False.",
        ),
    ),
    (
        r"\w*Pool",
        r"does not support dilations",
        _form(
            "TensorRT's pooling has no dilation",
            "Pool with dilation=1. For the same result, take the window's elements as shifted "
            "slices, and combine them with torch.maximum or a sum.",
        ),
    ),
    (
        r"\w*Lp\w+",
        r"Only L1 and L2",
        _form(
            "TensorRT has only the L1 and L2 norms", "Write it out: sum(abs(x) ** p) ** (1 / p)."
        ),
    ),
    (
        "LSTM|GRU|RNN",
        r"layout == 1",
        _form(
            "the runtime takes the steps on the first axis, not the batch",
            "Set layout=0, and transpose the input and the results.",
        ),
    ),
    (
        "Gemm",
        r"must have 2D inputs",
        _form(
            "TensorRT's Gemm takes only matrices",
            "Write it as MatMul and Add, as an export with opset_version=18 does.",
        ),
    ),
    (
        "Mod",
        r"fmod attribute is set to 0",
        _form("TensorRT has this remainder only for integers", "Write x - floor(x / y) * y."),
    ),
    (
        "Resize",
        r"transformationMode ==",
        _form(
            "TensorRT lacks this coordinate_transformation_mode",
            "Use half_pixel, pytorch_half_pixel, asymmetric or align_corners. Crop by a slice.",
        ),
    ),
    (
        "Resize",
        r"keep_aspect_ratio_policy|axesInterlacingNeeded",
        _form(
            "TensorRT needs the final size or scale of every axis",
            "Store one for each axis, and leave out the attributes axes and "
            "keep_aspect_ratio_policy.",
        ),
    ),
    ("ScatterND", r"reduction", _ONLY_OVERWRITES),
    ("ScatterElements", r"reduction", _NO_SCATTER_PLUGIN),
    (
        "TensorScatter",
        r"required to be 4D|Only linear mode",
        _form(
            "TensorRT updates only a cache of 4 axes, in linear mode",
            "Give the cache the shape [batch, heads, length, size], with mode='linear'.",
        ),
    ),
    (
        "ConvTranspose",
        r"Strided & Dilated",
        _form(
            "TensorRT has no transposed convolution with both a stride and a dilation",
            "Set dilation=1, and put zeros between the kernel's weights.",
        ),
    ),
    ("GridSample", r"nbDims == 4", _NO_VOLUMES),
    ("RoiAlign", r"plugin", _NO_ROI_PLUGIN),
    (
        "Range|Celu",
        r"input types for Range|rank is -1",
        Cause(
            "unsupported_type",
            "TensorRT does not have this operator in half precision",
            joined("Cast its inputs to float32, and its result back.", FALLBACK),
        ),
    ),
    (
        "Loop",
        r"no trip limit|newNodeOrder|input was not registered",
        Cause(
            "needs_constant",
            "TensorRT must know the loop's number of steps before it starts",
            joined(
                "Loop a fixed number of times, or once for each row of an input, with no early "
                "exit. Or export one step, and loop in the client.",
                FALLBACK,
            ),
        ),
    ),
)
_BITS = _lacking(
    "TensorRT has no bit operations, and only those with a constant can be replaced",
    "Make the shift or mask a constant. For flags of 0 and 1, use bool tensors.",
)
# What to write for an operator that TensorRT lacks altogether.
_REPLACEMENTS = {
    "Col2Im": "Export with a fixed output_size, which is repaired.",
    "CumProd": "For positive values, write exp(cumsum(log(x))).",
    "DFT": "Give the transform a fixed length of up to 4096, which is repaired.",
    "Expm1": "Write exp(x) - 1.",
    "Log1p": "Write log(1 + x).",
    "Bernoulli": "Write rand_like(p) < p.",
    "MaxUnpool": "Scatter the values into a flat tensor of zeros, at the indices.",
}


def refused_form(text: str, node: Node) -> Cause | None:
    for ops, pattern, cause in _REFUSED_FORMS:
        if re.fullmatch(ops, node.op) and re.search(pattern, text):
            return cause
    return None


def lacking_operator(op: str) -> Cause:
    if op.startswith(("Bitwise", "BitShift")):
        return _BITS
    message = "this version of TensorRT does not have this operator"
    return _lacking(message, _REPLACEMENTS.get(op, "Move this step to the client."))
