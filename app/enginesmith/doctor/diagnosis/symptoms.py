"""Which cause each complaint of TensorRT and of ONNX Runtime points to."""

import re
from dataclasses import dataclass

import onnx

from enginesmith.core.fixes import advise, joined, offer
from enginesmith.doctor.diagnosis.causes import (
    DATA_DEPENDENT,
    FALLBACK,
    INVALID_GRAPH,
    MERGED_DECODER,
    NO_COMPRESS,
    NO_FP8,
    NO_UNIQUE,
    ON_ONNX_RUNTIME,
    OUT_OF_MEMORY,
    QUANTIZED,
    SEQUENCE,
    SHAPE_CONFLICT,
    TOPK_LIMIT,
    Cause,
)
from enginesmith.doctor.diagnosis.operator_limits import lacking_operator, refused_form
from enginesmith.doctor.diagnosis.warnings import LACK_OF_MEMORY
from enginesmith.doctor.graph.outline import Node


@dataclass(frozen=True)
class Symptom:
    pattern: str
    cause: Cause


_IN_NO_EDITION = {"Unique": NO_UNIQUE, "Compress": NO_COMPRESS}
_NOT_IN_RTX = _IN_NO_EDITION | dict.fromkeys(("NonZero", "NonMaxSuppression"), DATA_DEPENDENT)
_UNSUPPORTED_TYPE = Cause(
    "unsupported_type",
    "the runtime does not support one of the types here",
    "Cast to float32 or int32 before this step, and export again.",
)

_SYMPTOMS = (
    Symptom(LACK_OF_MEMORY.pattern, OUT_OF_MEMORY),
    Symptom(
        r"Opset \d+ is under development|OpsetVersion\(\) >=|[Pp]re-opset|only \*guarantees\*"
        r"|implementation for \w+\([1-6]\)",
        Cause(
            "unsupported_opset",
            "the model's opset is one that the runtime does not support",
            "Export it again with opset_version=18.",
        ),
    ),
    Symptom(
        r"Cuda Runtime \(In generateForCurrent",
        Cause(
            "runtime_failed",
            "this release of TensorRT needs a GPU to build this graph",
            "Build on a host with a GPU.",
            on_rtx="TensorRT-RTX 1.7 or later needs none.",
        ),
    ),
    Symptom(
        r"CUDA error 222\b|UNSUPPORTED_PTX_VERSION|UnsupportedPtxVersion",
        Cause(
            "runtime_failed",
            "the NVIDIA driver is too old for a kernel that this release of TensorRT makes",
            "Update the driver, or install an older release of TensorRT.",
        ),
    ),
    Symptom(r"K exceeds the maximum", TOPK_LIMIT),
    Symptom(
        r"[Aa]ntialias",
        Cause(
            "unsupported_attribute",
            "TensorRT cannot resize with antialiasing",
            joined("Export with antialias=False, or resize in the client.", FALLBACK),
        ),
    ),
    Symptom(
        r"Dims::MAX_DIMS|Failed to convert ONNX dimensions",
        Cause(
            "operator_limit",
            "a tensor has more than the 8 axes that TensorRT allows",
            joined("Leave out axes of size 1, and join those that stay side by side.", FALLBACK),
        ),
    ),
    # The parser widens a uint8 constant, and then complains of two types.
    Symptom(r"types (UInt8 and Int32|Int32 and UInt8)", _UNSUPPORTED_TYPE),
    Symptom(
        r"must have (same input|identical) types|must be of same type|bound to different types",
        Cause(
            "unsupported_type",
            "its operands have different types",
            advise(
                "Cast them to one type. If they are fp16 and fp32, export in fp32, outside "
                "torch.autocast, and upload with {}.",
                precision="fp16",
            ),
        ),
    ),
    Symptom(
        r"ISqueezeLayer without an axes|[Cc]annot infer squeeze dimensions",
        Cause(
            "ambiguous_squeeze",
            "it removes every axis of size 1, so its rank would change when a free axis is 1",
            "Name the axis, as in x.squeeze(1), or raise the profile's min for that axis to 2.",
        ),
    ),
    Symptom(
        r"IRecurrenceLayer",
        Cause(
            "loop_changes_shape",
            "a tensor that it carries changes shape between steps, which TensorRT does not allow",
            joined(
                "Write into a tensor of the final size, or export one step and loop in the client.",
                FALLBACK,
            ),
        ),
    ),
    Symptom(
        r"ConditionalOutputLayer|op->input_size\(\)",
        Cause(
            "branches_differ",
            "its two branches give different shapes, which TensorRT does not allow",
            joined(
                "If it comes from x.squeeze(dim), index instead: x[:, 0]. If an input picks the "
                "branch, export a model for each.",
                FALLBACK,
            ),
        ),
    ),
    Symptom(
        r"is_weights\(\)|must be an? (initializer|constant)|build-time constant"
        r"|is not a constant|is a shape tensor and must have type|isInFlight",
        Cause(
            "needs_constant",
            "TensorRT needs a constant where the model has a value known only at run time",
            joined(
                "Pass a plain Python number there, and export with do_constant_folding=True.",
                FALLBACK,
            ),
        ),
    ),
    Symptom(
        r"of output arg .{1,200} does not match expected type",
        Cause(
            "invalid_graph",
            "its result is declared with another type than it has",
            "Declare the type that the detail expects, or add a Cast after this step.",
        ),
    ),
    Symptom(
        r"convertDtype|but must have type|[Uu]nsupported (ONNX )?data ?type|Type Error"
        r"|Could not find an implementation for \w+\(\d+\)|Failed to find kernel",
        _UNSUPPORTED_TYPE,
    ),
    Symptom(
        r"volume exceeds|exceeds .{0,40}2\^31|exceeds? (the )?(limit of )?2147483647",
        Cause(
            "tensor_too_large",
            "a tensor would have more elements than TensorRT can address",
            "Lower the profile's max sizes.",
        ),
    ),
    Symptom(
        r"shape constraints|self-consistent|reshape would change volume|cannot be reshaped"
        r"|[Bb]roadcast|dimensions must be equal|[Dd]imension mismatch|mismatched dimensions",
        SHAPE_CONFLICT,
    ),
    Symptom(
        r"not a graph input, initializer, or output|[Cc]ycle|not acyclic|duplicate tensor name"
        r"|Duplicate definition|topologically|was not registered|invalid model",
        INVALID_GRAPH,
    ),
)
_WHATEVER_THE_NODE = ("out_of_memory", "unsupported_opset", "runtime_failed", "tensor_too_large")
_UNKNOWN_OPERATOR = re.compile(
    r"Plugin not found|not found in plugin registry|No importer registered|^false$"
    r"|is not a registered function/op|No Op registered|has no runners|failed to load \w+ plugin"
    r"|Op type \w+ is not supported"
)


def find_cause(text: str, node: Node | None, runtime: str) -> Cause | None:
    if "require hardware with FP8" in text:
        return NO_FP8
    if node and _UNKNOWN_OPERATOR.search(text):
        return _missing_operator(node, runtime)
    cause = next((one.cause for one in _SYMPTOMS if re.search(one.pattern, text)), None)
    if node is None or (cause and cause.code in _WHATEVER_THE_NODE):
        return cause
    if runtime == "TensorRT" and node.op.endswith("uantizeLinear"):
        return QUANTIZED
    if runtime == "TensorRT" and is_merged_decoder(node):
        return MERGED_DECODER
    return refused_form(text, node) or cause


def is_merged_decoder(node: Node) -> bool:
    return node.op == "If" and (node.label == "optimum::if" or node.input(0) == "use_cache_branch")


def _missing_operator(node: Node, runtime: str) -> Cause:
    domain = node.proto.domain.removeprefix("ai.onnx") and node.proto.domain
    if runtime != "TensorRT":
        return Cause(
            "unsupported_operator",
            f"{runtime} has no operator {node.op} in the domain '{domain or 'ai.onnx'}'",
            joined(
                "Export it with standard ONNX operators.",
                offer("A TensorRT plugin needs {}.", backend="tensorrt"),
            ),
        )
    if re.search("QLinear|Quantize|Integer|^QGemm|^QAttention|NBits", node.op):
        return QUANTIZED
    if domain == "ai.onnx.ml":
        return Cause(
            "unsupported_operator",
            "it is a classical machine-learning operator (ai.onnx.ml), and TensorRT has none",
            joined(ON_ONNX_RUNTIME, "For TensorRT, export the model as tensor operators."),
        )
    if domain.startswith("com.microsoft"):
        return Cause(
            "unsupported_operator",
            f"it is one of ONNX Runtime's own operators ({domain}), left by its optimizer",
            joined("Upload the model as it was before it was optimized.", FALLBACK),
        )
    if domain or not onnx.defs.has(node.op):
        return Cause(
            "missing_plugin",
            f"it is a custom operator (domain '{domain}'), and no loaded plugin provides it",
            f"Put the TensorRT plugin library for {node.op} in the folder that "
            "ENGINESMITH_PLUGIN_DIR names, or export the model with standard operators.",
            on_rtx="NVIDIA's own plugins come with standard TensorRT, not RTX."
            * ("TRT" in node.op),
        )
    if re.search("Sequence|Optional", node.op):
        return SEQUENCE
    return _NOT_IN_RTX.get(node.op) or lacking_operator(node.op)


def foreseen_cause(node: Node, top_k: int | None, is_rtx: bool) -> Cause | None:
    """Returns what TensorRT is known to refuse, though it only says so once the rest has parsed."""
    if node.op == "TopK" and (top_k or 0) > 3840:
        return TOPK_LIMIT
    return (_NOT_IN_RTX if is_rtx else _IN_NO_EDITION).get(node.op)
