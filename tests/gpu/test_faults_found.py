"""Wrong answers on the GPU are traced to their node, and mended where precision is the cause."""

import numpy as np
import pytest

from tests.support import faults, models
from tests.support.builds import normal, save_graph
from tests.support.reference import Reference, relative_error

pytestmark = pytest.mark.gpu


def finding_of(build, code):
    return next(one for one in build["findings"] if one["code"] == code)


def test_a_wrong_answer_is_traced_to_its_node(gpu):
    """The product overflows fp16 on a GPU. ONNX Runtime on a CPU computes it in fp32."""
    model = models.graph("""
        g (float[N, 64] x) => (float[N, 64] y) <float[1] large = {200}, float one = {1}> {
            [first] a = Abs(x)
            [shift] b = Add(a, one)
            [scale] c = Mul(b, large)
            [narrow] d = Cast <to = 10> (c)
            [turn] t = Transpose(d)
            [fault] e = MatMul(d, t)
            [root] f = Log(e)
            [widen] g = Cast <to = 1> (f)
            [last] y = MatMul(g, x)
        }""")
    failed = gpu.upload(model).json()["build"]
    assert finding_of(failed, "verification_failed")["node"] in ("fault", "root", "widen")
    small = faults.Reproducer(gpu.http.get(f"/builds/{failed['id']}/reproducer").content)
    assert "fault" in small.nodes
    assert "first" not in small.nodes
    assert small.arrays("inputs")
    assert small.arrays("expected")


def test_the_nodes_that_fp16_harms_stay_in_fp32(gpu, tmp_path):
    path = faults.cancelling(tmp_path)
    build = gpu.deploy(path, precision="fp16")
    assert (build["backend"], build["verification"]["passed"]) == ("tensorrt", True)
    raised = finding_of(build, "precision_raised")
    assert "'fault' (Add)" in raised["message"]
    assert "MatMul" not in raised["message"]
    feed = {"x": normal(3, 16)}
    assert relative_error(gpu.infer_arrays(build["model"], feed)[0], Reference(path)(feed)) < 0.03


def test_a_model_that_amplifies_tf32_gets_fp32s_precision(gpu, tmp_path):
    """The two products are nearly equal, so that their difference is mostly rounding."""
    text = """(float[n, 64] x) => (float[n, 64] y) {
        a = MatMul(x, w) near = Add(x, one) b = MatMul(near, v) y = Sub(a, b) }"""
    weights = normal(64, 64)
    others = {"v": weights * np.float32(1.01), "one": np.float32([0.001])}
    path = save_graph(tmp_path, text, w=weights, **others)
    build = gpu.deploy(path, tolerance="0.01")
    assert finding_of(build, "products_split")["repaired"]
    feed = {"x": normal(3, 64)}
    assert relative_error(gpu.infer_arrays(build["model"], feed)[0], Reference(path)(feed)) < 0.002


def test_a_depthwise_filter_before_a_transpose_is_right(gpu, tmp_path):
    text = """(float[n, 120, 1, width] x) => (float[n, width, 120] y) <int64[1] row = {2}> {
        c = Conv<group = 120, pads = [0, 3, 0, 3]>(x, w) g = Sigmoid(c) m = Mul(c, g) a = Add(x, m)
        s = Squeeze(a, row) y = Transpose<perm = [0, 2, 1]>(s) }"""
    path = save_graph(tmp_path, text, w=normal(120, 1, 1, 7))
    build = gpu.deploy(path, dims="n=1:4:4,width=40:128:400")
    assert finding_of(build, "depthwise_unrolled")["repaired"]
    feed = {"x": normal(3, 120, 1, 72)}
    assert relative_error(gpu.infer_arrays(build["model"], feed)[0], Reference(path)(feed)) < 0.01
