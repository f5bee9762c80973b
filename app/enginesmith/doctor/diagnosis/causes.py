"""Why a runtime refuses a graph, in plain words, and what to do about it."""

from dataclasses import dataclass, replace

from enginesmith.core.fixes import Fix, advise, joined, offer

FALLBACK = offer("Or serve it on ONNX Runtime with {}.", fallback=True)
ON_ONNX_RUNTIME = joined(
    offer("Serve it on ONNX Runtime with {}.", fallback=True),
    offer("Or skip TensorRT with {}.", backend="onnxruntime"),
)
LESS_MEMORY = joined("Lower the profile's max sizes.", offer("Or use {}.", precision="fp16"))


@dataclass(frozen=True)
class Cause:
    code: str
    # Follows the node's name and a colon, where there is a node.
    message: str
    fix: Fix | str
    # Further advice, which holds for only one edition of TensorRT.
    on_rtx: str = ""
    on_standard: str = ""

    def for_edition(self, is_rtx: bool) -> "Cause":
        """Puts the advice for this edition after the fix's first sentence."""
        if not (advice := self.on_rtx if is_rtx else self.on_standard):
            return self
        first, *others = joined(self.fix).sentences
        return replace(self, fix=Fix((first, (advice,), *others)), on_rtx="", on_standard="")


DATA_DEPENDENT = Cause(
    "data_dependent_shape",
    "the size of its result depends on the data, which this edition of TensorRT cannot build",
    joined(
        "Export the model without this step and do it in the client, or use a fixed-size form such "
        "as TopK or a mask.",
        FALLBACK,
    ),
    on_rtx="Standard TensorRT (enginesmith[tensorrt]) has this operator.",
)
NO_UNIQUE = Cause(
    "data_dependent_shape",
    "the size of its result depends on the data, and no edition of TensorRT has this operator",
    joined(
        "Export the model without this step and do it in the client, or use a fixed-size form such "
        "as TopK or a mask.",
        FALLBACK,
    ),
)
NO_COMPRESS = replace(
    NO_UNIQUE, on_standard="This edition also takes it written as NonZero and Gather."
)
OUT_OF_MEMORY = Cause(
    "out_of_memory",
    "the build needed more memory than it was given",
    joined(
        LESS_MEMORY,
        "Or raise workspace_mb if you set it, or build on a GPU that has more free memory.",
    ),
)
NO_FP8 = Cause(
    "unsupported_quantization",
    "the model is quantized to fp8, which needs a GPU of compute capability 8.9 or later, such "
    "as an L4 or H100. An A100, A10 or T4 has none",
    advise(
        "Upload the float model with {}, or with {} and a sample. Or build on such a GPU.",
        precision=("fp16", "int8"),
    ),
)
QUANTIZED = Cause(
    "unsupported_quantization",
    "it is quantized in a form that TensorRT does not take",
    joined(
        advise(
            "Upload the float model with {} and a sample, or quantize it to symmetric int8 "
            "QuantizeLinear and DequantizeLinear pairs.",
            precision="int8",
        ),
        FALLBACK,
    ),
)
SEQUENCE = Cause(
    "unsupported_operator",
    "TensorRT has no sequences or optional values, and this one cannot be unrolled",
    joined(
        "Replace the Python list of tensors with torch.stack, or give it a fixed length.", FALLBACK
    ),
)
TOPK_LIMIT = Cause(
    "operator_limit",
    "TensorRT's TopK returns at most 3840 values",
    joined(
        "Lower k to 3840 or less; in detectors it is the number of boxes kept before NMS.", FALLBACK
    ),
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
MERGED_DECODER = Cause(
    "branches_differ",
    "it joins Optimum's two decoders, with and without a cache. Their caches differ in length, "
    "and TensorRT needs the branches of an If to give the same shapes",
    joined(
        "Upload the unmerged files as two models: decoder_model.onnx for the first step, and "
        "decoder_with_past_model.onnx for the others. optimum-cli export onnx --no-post-process "
        "writes them.",
        FALLBACK,
    ),
)
