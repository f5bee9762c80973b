"""The troublesome models of tests/cases, and how each must end on TensorRT-RTX 1.7.

In cases.json, `expect` is builds, repaired, refused or either, and `mentions` are words that a
refusal must hold (`a|b` is one of the two). `profile` and `options` go with the upload. `shapes`
and `values` make an input that works, and `tolerance` is the error allowed if not 0.001.
"""

import json

import numpy as np
import onnx

from enginesmith.core.tensors import is_float
from enginesmith.doctor.proofs.stand_in import compute_in_float32
from tests.support.builds import CASES
from tests.support.reference import Reference

ALL = {case["name"]: case for case in json.loads((CASES / "cases.json").read_text())}

# cases.json allows `either` for some of these. The docs promise the repair.
REPAIRS = {
    "argmax_rank1_int": ["vector_as_row"],
    "attention23_in_if": ["operators_expanded"],
    "attention23_kv_cache": ["operators_expanded"],
    "attention23_same_qkv": ["operators_expanded"],
    "bitshift_unpack": ["bits_as_arithmetic"],
    "convtranspose_bf16": ["bf16_widened"],
    "dynamic_quantized": ["quantization_emulated"],
    "int16_input": ["types_widened"],
    "keras_loop_maxint": ["loop_counted"],
    "loop_growing_state": ["loop_unrolled"],
    "lstm_last_state": ["recurrence_widened"],
    "masked_assign": ["mask_as_where"],
    "matmul_4bit": ["weights_dequantized"],
    "ort_fused_conv": ["fused_ops_split"],
    "qdq_int32_bias": ["bias_dequantized"],
    "qlinear_conv": ["quantized_ops_split"],
    "reduce_computed_axes": ["constants_folded"],
    "reshape_fixed_batch": ["batch_unbaked"],
    "resize_antialias": ["resize_as_matmul"],
    "roi_align": ["operators_replaced"],
    "scatternd_add": ["scatter_split"],
    "sequence_split": ["sequences_removed"],
    "topk_over_3840": ["topk_split"],
    "uint8_transpose_input": ["types_widened"],
}
# The `either` cases that are refused, and as what. All others build.
REFUSALS = {
    "duplicate_input": "duplicate_input",
    "dynamic_channels": "profile_unrunnable",
    "merged_decoder_profile": "branches_differ",
    "no_outputs": "no_outputs",
    "old_opset6": "unsupported_opset",
    "sam_float_size": "shape_tensor_needs_values",
    "shape_tensor_input": "shape_tensor_needs_values",
    "squeeze_no_axes": "ambiguous_squeeze",
}


def is_refused(case):
    return case["expect"] == "refused" or case["name"] in REFUSALS


def path_of(case):
    return CASES / f"{case['name']}.onnx"


def tolerance_of(case):
    return case.get("tolerance", 0.001)


def unmentioned(case, text):
    choices = [words.lower().split("|") for words in case["mentions"]]
    return [words for words in choices if not any(word in text.lower() for word in words)]


def answers(model, inputs):
    """ONNX Runtime's answers. It lacks most kernels for bf16, so that type runs as float32."""
    wide = onnx.ModelProto.FromString(model.SerializeToString())
    compute_in_float32(wide, [onnx.TensorProto.BFLOAT16])
    return Reference(wide)(
        {name: x.astype(np.float32) if x.dtype == "bfloat16" else x for name, x in inputs.items()}
    )


def inputs_of(case, dtypes):
    """The case's `values`. Other inputs get distinct numbers, so that no choice is a tie."""
    random, inputs = np.random.default_rng(0), {}
    for name, shape in case["shapes"].items():
        count = int(np.prod(shape))
        data = random.permutation(count) / (count if is_float(np.dtype(dtypes[name])) else 1)
        inputs[name] = np.array(case.get("values", {}).get(name, data), dtypes[name]).reshape(shape)
    return inputs
