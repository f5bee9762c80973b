"""What TensorRT's and ONNX Runtime's complaints mean, and what to do about each."""

import re
from dataclasses import dataclass

import onnx

from enginesmith.doctor.graph.outline import Node

FALLBACK = "Or serve it on ONNX Runtime with fallback=true."


@dataclass(frozen=True)
class Cause:
    code: str
    # Follows the node's name and a colon, where there is a node.
    message: str
    fix: str


@dataclass(frozen=True)
class Symptom:
    pattern: str
    cause: Cause


_DATA_DEPENDENT = Cause(
    "data_dependent_shape",
    "the size of its result depends on the data, which this edition of TensorRT cannot build",
    "Export the model without this step and do it in the client, or use a fixed-size form such "
    f"as TopK or a mask. Standard TensorRT (enginesmith[tensorrt]) may build it. {FALLBACK}",
)
_QUANTIZED = Cause(
    "unsupported_quantization",
    "it is quantized in a form that TensorRT does not take",
    "Upload the float model with precision=int8 and a sample, or quantize it to symmetric int8 "
    f"QuantizeLinear and DequantizeLinear pairs. {FALLBACK}",
)
_SEQUENCE = Cause(
    "unsupported_operator",
    "TensorRT has no sequences or optional values, and this one cannot be unrolled",
    f"Replace the Python list of tensors with torch.stack, or give it a fixed length. {FALLBACK}",
)
TOPK_LIMIT = Cause(
    "operator_limit",
    "TensorRT's TopK returns at most 3840 values",
    f"Lower k to 3840 or less; in detectors it is the number of boxes kept before NMS. {FALLBACK}",
)
SHAPE_CONFLICT = Cause(
    "shape_conflict",
    "the shapes that reach it do not fit together at some sizes of the profile",
    "Narrow the profile to sizes that the model takes, or export it with those axes dynamic "
    "(dynamic_shapes or dynamic_axes in torch.onnx.export).",
)
INVALID_GRAPH = Cause(
    "invalid_graph",
    "the graph is not valid ONNX",
    "Export it again. If a tool edited it, run onnx.checker.check_model after each edit.",
)
UNTYPED_OUTPUT = Cause(
    "invalid_graph",
    "the graph's output is declared with no type",
    "Set it, as in model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT. "
    "For standard operators, model = onnx.shape_inference.infer_shapes(model) finds it.",
)
_BY_OPERATOR = dict.fromkeys(
    ("NonZero", "NonMaxSuppression", "Unique", "Compress"), _DATA_DEPENDENT
)

_SYMPTOMS = (
    Symptom(
        r"out of memory|OutOfMemory|cudaErrorMemoryAllocation|insufficient (workspace|memory)"
        r"|Requested amount of GPU memory|bad_alloc",
        Cause(
            "out_of_memory",
            "the build needed more memory than it was given",
            "Lower the profile's max sizes, use precision=fp16, raise workspace_mb if you set it, "
            "or build on a GPU that has more free memory.",
        ),
    ),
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
            "Build on a host with a GPU, or install TensorRT-RTX 1.7 or later.",
        ),
    ),
    Symptom(r"K exceeds the maximum", TOPK_LIMIT),
    Symptom(
        r"[Aa]ntialias",
        Cause(
            "unsupported_attribute",
            "TensorRT cannot resize with antialiasing",
            f"Export with antialias=False, or resize in the client. {FALLBACK}",
        ),
    ),
    Symptom(
        r"with reduction is not supported|Unsupported reduction type",
        Cause(
            "unsupported_attribute",
            "TensorRT's scatter can only overwrite, not accumulate",
            f"Write the sum as a one-hot matrix product: one_hot(index, n).T @ values. {FALLBACK}",
        ),
    ),
    Symptom(
        r"does not support dilations|Only L1 and L2|training_mode|[Tt]raining mode|layout == 1",
        Cause(
            "unsupported_attribute",
            "the runtime has this operator, but not with these attributes",
            "Call model.eval() before the export. If you did, use the operator's plain form, "
            "as the detail says.",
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
            "Write into a tensor of the final size, or export one step and loop in the client. "
            + FALLBACK,
        ),
    ),
    Symptom(
        r"ConditionalOutputLayer",
        Cause(
            "branches_differ",
            "its two branches give different shapes, which TensorRT does not allow",
            "If it comes from x.squeeze(dim), index instead: x[:, 0]. " + FALLBACK,
        ),
    ),
    Symptom(
        r"is_weights\(\)|must be an? (initializer|constant)|build-time constant"
        r"|is not a constant|is a shape tensor and must have type",
        Cause(
            "needs_constant",
            "TensorRT needs a constant where the model has a value known only at run time",
            "Pass a plain Python number there, and export with do_constant_folding=True. "
            + FALLBACK,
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
        Cause(
            "unsupported_type",
            "the runtime does not support one of the types here",
            "Cast to float32 or int32 before this step, and export again.",
        ),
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
_UNKNOWN_OPERATOR = re.compile(
    r"Plugin not found|not found in plugin registry|No importer registered|^false$"
    r"|is not a registered function/op|No Op registered|has no runners|failed to load \w+ plugin"
)


def find_cause(text: str, node: Node | None, runtime: str) -> Cause | None:
    if node and _UNKNOWN_OPERATOR.search(text):
        return _missing_operator(node, runtime)
    if node and runtime == "TensorRT" and node.op.endswith("uantizeLinear"):
        return _QUANTIZED
    return next((one.cause for one in _SYMPTOMS if re.search(one.pattern, text)), None)


def _missing_operator(node: Node, runtime: str) -> Cause:
    domain = node.proto.domain.removeprefix("ai.onnx") and node.proto.domain
    if runtime != "TensorRT":
        return Cause(
            "unsupported_operator",
            f"{runtime} has no operator {node.op} in the domain '{domain or 'ai.onnx'}'",
            "Export it with standard ONNX operators. A TensorRT plugin needs backend=tensorrt.",
        )
    if re.search("QLinear|Quantize|Integer|^QGemm|^QAttention|NBits", node.op):
        return _QUANTIZED
    if domain == "ai.onnx.ml":
        return Cause(
            "unsupported_operator",
            "it is a classical machine-learning operator (ai.onnx.ml), and TensorRT has none",
            "Use backend=onnxruntime, and convert with options={'zipmap': False} in skl2onnx.",
        )
    if domain.startswith("com.microsoft"):
        return Cause(
            "unsupported_operator",
            f"it is one of ONNX Runtime's own operators ({domain}), left by its optimizer",
            f"Upload the model as it was before it was optimized. {FALLBACK}",
        )
    if domain or not onnx.defs.has(node.op):
        return Cause(
            "missing_plugin",
            f"it is a custom operator (domain '{domain}'), and no loaded plugin provides it",
            f"Put the TensorRT plugin library for {node.op} in the folder that "
            "ENGINESMITH_PLUGIN_DIR names, or export the model with standard operators."
            + (" NVIDIA's own plugins come with standard TensorRT, not RTX." * ("TRT" in node.op)),
        )
    if re.search("Sequence|Optional", node.op):
        return _SEQUENCE
    return _BY_OPERATOR.get(node.op) or Cause(
        "unsupported_operator",
        "this version of TensorRT does not have this operator",
        f"Write that step with other operators, or move it to the client. {FALLBACK}",
    )


def foreseen_cause(node: Node, top_k: int | None, is_rtx: bool) -> Cause | None:
    """What TensorRT is known to refuse, though it only says so once the rest has parsed."""
    if node.op == "TopK" and (top_k or 0) > 3840:
        return TOPK_LIMIT
    return _BY_OPERATOR.get(node.op) if is_rtx else None
