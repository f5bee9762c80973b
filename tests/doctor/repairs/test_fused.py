"""Graphs as ONNX Runtime's optimizers save them, and each form of its fused operators."""

import pytest
from onnxruntime.quantization import quantize_dynamic

from tests.doctor.repairs.graphs import LEVELS, ops, optimized, repaired_by, write

CNN = """(float[n,3,8,8] x) => (float[n,5] y)
    <float low = {0}, float high = {6}, float[4] twice = {1, 1, 2, 2}, float[0] none = {}> {
    a = Conv<pads = [1, 1, 1, 1]>(x, w1, b1) b = Clip(a, low, high)
    c = Conv<group = 32, pads = [1, 1, 1, 1]>(b, w2) d = LeakyRelu<alpha = 0.2>(c)
    e = Conv<pads = [1, 1, 1, 1]>(d, w3) f = Add(e, b) g = Relu(f)
    mean = GlobalAveragePool(g) gate = Conv(mean, w4) open = HardSigmoid<alpha = 0.3>(gate)
    h = Mul(g, open) i = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(h)
    up = Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(
        i, none, twice)
    j = Conv(up, w5) sig = Sigmoid(j) silu = Mul(j, sig) t = Softplus(silu) k = Conv(t, w6)
    l = GlobalMaxPool(k) m = Flatten(l) o = Gemm(m, w7) y = LeakyRelu<alpha = 0.3>(o) }"""
CNN_WEIGHTS = {"w1": (32, 3, 3, 3), "b1": (32,), "w2": (32, 1, 3, 3), "w3": (32, 32, 3, 3)}
CNN_WEIGHTS |= {"w4": (32, 32, 1, 1), "w5": (20, 32, 1, 1), "w6": (12, 20, 1, 1), "w7": (12, 5)}


@pytest.mark.parametrize("opset", [11, 18])
def test_an_optimized_cnn(tmp_path, opset):
    path = optimized(write(tmp_path, CNN, opset, **CNN_WEIGHTS), LEVELS.ORT_ENABLE_EXTENDED)
    assert {"FusedConv", "FusedGemm"} <= set(ops(path))
    assert repaired_by(path, tolerance=1e-3) == ["fused_ops_split"]


@pytest.mark.parametrize("backend", ["onnxruntime", "tensorrt"])
def test_a_cnn_in_the_layout_of_one_cpu_is_refused(tmp_path, service, backend):
    path = optimized(write(tmp_path, CNN, **CNN_WEIGHTS), LEVELS.ORT_ENABLE_ALL)
    if "ReorderOutput" not in ops(path):
        pytest.skip("ONNX Runtime has no blocked layout for this CPU")
    reply = service.upload(path, backend=backend, fallback="true")
    assert reply.status_code == 422
    assert reply.json()["build"]["findings"][0]["code"] == "blocked_layout"


TOKENS = "float[n,s,16] x"
FORMS = {
    "matmul_transposed": (
        "float[n,4,3] a, float[n,5,4] b",
        "FusedMatMul<transA = 1, transB = 1, alpha = 0.5>(a, b)",
    ),
    "matmul_batch_moved": (
        "float[4,2,3,5] a, float[6,2,3,5] b",
        "FusedMatMul<transBatchA = 1, transBatchB = 1, transB = 1>(a, b)",
    ),
    "bias_gelu": (TOKENS, "BiasGelu(x, g)"),
    "fast_gelu": (TOKENS, "FastGelu(x, g)"),
    "quick_gelu": (TOKENS, "QuickGelu(x)"),
    "skip_norm": (
        f"{TOKENS}, float[n,s,16] r",
        "SkipLayerNormalization<epsilon = 0.01>(x, r, g, h, h)",
    ),
    "attention": (TOKENS, "Attention<num_heads = 4>(x, w, c)"),
    "attention_causal": (
        TOKENS,
        "Attention<num_heads = 2, unidirectional = 1, scale = 0.2>(x, w, c)",
    ),
    "attention_masked": (f"{TOKENS}, int32[n,s] mask", "Attention<num_heads = 4>(x, w, c, mask)"),
    "attention_mask_per_query": (
        f"{TOKENS}, int32[n,s,s] mask",
        "Attention<num_heads = 4>(x, w, c, mask)",
    ),
    "attention_biased": (
        f"{TOKENS}, float[n,4,s,s] p",
        "Attention<num_heads = 4, qkv_hidden_sizes = [12, 12, 24]>(x, w, c, , , p)",
    ),
    "multi_head": (
        f"{TOKENS}, float[n,5,16] k, float[n,5,16] v, int32[n,5] mask",
        "MultiHeadAttention<num_heads = 4>(x, k, v, c, mask)",
    ),
}
WEIGHTS = {"g": (16,), "h": (16,), "w": (16, 48), "c": (48,)}


@pytest.mark.parametrize("opset", [12, 20])
@pytest.mark.parametrize("name", FORMS)
def test_fused_operators(tmp_path, name, opset):
    inputs, call = FORMS[name]
    text = f"({inputs}) => (float[] y) {{ y = com.microsoft.{call} }}"
    assert repaired_by(write(tmp_path, text, opset, **WEIGHTS)) == ["fused_ops_split"]


@pytest.mark.parametrize("opset", [12, 18])
def test_a_fused_encoder(tmp_path, opset):
    text = """(int32[n,s] ids, int32[n,s] kinds, int32[n,s] mask) => (float[] y, float[] total) {
        e, lengths = com.microsoft.EmbedLayerNormalization(
        ids, kinds, words, places, words, g, h, mask)
        a = com.microsoft.Attention<num_heads = 4>(e, w, c, lengths)
        r, "", "", total = com.microsoft.SkipSimplifiedLayerNormalization(a, e, g, h)
        u = com.microsoft.Gelu(r)
        y = SimplifiedLayerNormalization(u, g) }"""
    path = write(tmp_path, text, opset, words=(4, 16), places=(8, 16), **WEIGHTS)
    assert repaired_by(path) == ["fused_ops_split"]


def test_a_quantized_encoder(tmp_path):
    text = """(int32[n,s] ids, int32[n,s] mask) => (float[] y) {
        e, lengths = com.microsoft.EmbedLayerNormalization(ids, ids, words, places, words, g, h,
            mask)
        y = com.microsoft.Attention<num_heads = 4>(e, w, c, lengths) }"""
    path, quantized = (
        write(tmp_path, text, words=(4, 16), places=(8, 16), **WEIGHTS),
        tmp_path / "q.onnx",
    )
    quantize_dynamic(path, quantized, reduce_range=True, extra_options={"DefaultTensorType": 1})
    assert {"QEmbedLayerNormalization", "QAttention"} <= set(ops(quantized))
    assert repaired_by(quantized, tolerance=0.02) == ["fused_ops_split", "quantization_emulated"]


def test_attention_with_a_cache(tmp_path):
    text = """(float[n,3,16] x, float[2,n,4,s,4] past) => (float[] y, float[] present) {
        y, present = com.microsoft.Attention<num_heads = 4, unidirectional = 1>(
        x, w, c, , past) }"""
    assert repaired_by(write(tmp_path, text, **WEIGHTS)) == ["fused_ops_split"]
