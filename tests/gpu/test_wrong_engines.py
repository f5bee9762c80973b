"""Engines that are really wrong must not go live, and right ones of the same models must."""

import os
from pathlib import Path

import numpy as np
import pytest

from benchmarks.exports import exported
from tests.support import models
from tests.support.builds import CASES, normal, save_graph
from tests.support.reference import Reference, relative_error
from tests.support.service import Service, refusal

pytestmark = pytest.mark.gpu

ONE_PICTURE = "batch=1:1:1,height=128:224:320,width=128:224:320"


def error_of(response):
    assert refusal(response, 422, "build_failed")
    return next(one for one in response.json()["build"]["findings"] if one["severity"] == "error")


def test_efficientnet_is_right_at_sizes_that_were_not_verified(gpu):
    path, random = exported("efficientnet"), np.random.default_rng(0)
    name, reference = gpu.deploy(path, dims=ONE_PICTURE)["model"], Reference(path)
    for size in ((131, 300), (256, 160), (224, 224), (131, 300)):
        feed = {"input": random.standard_normal((1, 3, *size), np.float32)}
        assert relative_error(gpu.infer_arrays(name, feed)[0], reference(feed)) < 0.02


def test_efficientnet_with_specialized_kernels_is_caught(tmp_path):
    if not pytest.importorskip("tensorrt_rtx").__version__.startswith(("1.4.", "1.5.", "1.6.")):
        pytest.skip("The fault is known of TensorRT-RTX 1.4 to 1.6")
    paths = [str(Path(__file__).with_name("specialized")), os.environ.get("PYTHONPATH")]
    environment = {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    with Service(tmp_path, environment=environment, reduce_seconds="0") as service:
        error = error_of(service.upload(exported("efficientnet"), dims=ONE_PICTURE))
    assert error["code"] == "verification_failed"
    assert "tolerance" not in error["fix"]


def test_an_overflow_in_an_fp16_graph_is_caught(gpu):
    """ONNX Runtime on a CPU computes this in fp32, and gets small numbers."""
    model = models.graph("""
        g (float[N, 64] x) => (float[N, 64] y)
            <float[1] large = {20000}, int64[2] size = {64, 64}> {
            wide = Expand(large, size)
            weights = Cast <to = 10> (wide)
            positive = Abs(x)
            half = Cast <to = 10> (positive)
            product = MatMul(half, weights)
            root = Log(product)
            y = Cast <to = 1> (root)
        }""")
    error = error_of(gpu.upload(model))
    assert error["code"] == "verification_failed"
    assert "tolerance" not in error["fix"]


def test_a_norm_of_large_values_is_right_in_fp16(gpu):
    path = CASES / "fp16_overflow.onnx"
    feed = {"x": np.random.default_rng(0).standard_normal((2, 16), np.float32) * 3}
    outputs, _ = gpu.infer_arrays(gpu.deploy(path, precision="fp16")["model"], feed)
    assert relative_error(outputs, Reference(path)(feed)) < 0.03


def test_attention_is_right_at_the_shapes_that_rtx_1_4_gets_wrong(gpu, tmp_path):
    text = """(float[n, length, 32] x) => (float[n, length, 32] y) <int64[2] heads = {-1, 16},
            int64[1] rest = {-1}, float quarter = {0.25}> {
        sizes = Shape<end = 2>(x) split = Concat<axis = 0>(sizes, heads)
        whole = Concat<axis = 0>(sizes, rest)
        q1 = MatMul(x, wq) q2 = Add(q1, b) q3 = Reshape(q2, split) q = Transpose<perm=[0,2,1,3]>(q3)
        k1 = MatMul(x, wk) k2 = Add(k1, b) k3 = Reshape(k2, split) k = Transpose<perm=[0,2,3,1]>(k3)
        v1 = MatMul(x, wv) v2 = Add(v1, b) v3 = Reshape(v2, split) v = Transpose<perm=[0,2,1,3]>(v3)
        scores = MatMul(q, k) scaled = Mul(scores, quarter) shares = Softmax(scaled)
        mixed = MatMul(shares, v) turned = Transpose<perm=[0,2,1,3]>(mixed)
        joined = Reshape(turned, whole) o1 = MatMul(joined, wo) o2 = Add(o1, b) o3 = Add(o2, x)
        y = LayerNormalization(o3, gain, b)
    }"""
    random = np.random.default_rng(0)
    weights = {f"w{one}": random.normal(0, 0.2, (32, 32)).astype(np.float32) for one in "qkvo"}
    path = save_graph(tmp_path, text, **weights, b=normal(32), gain=np.ones(32, np.float32))
    name, reference = gpu.deploy(path, pad="off")["model"], Reference(path)
    for size in [(4, 10), (2, 21), (8, 5), (1, 40), (3, 10)] * 5:
        feed = {"x": random.standard_normal((*size, 32), np.float32)}
        assert relative_error(gpu.infer_arrays(name, feed)[0], reference(feed)) < 0.02
