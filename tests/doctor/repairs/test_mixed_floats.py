"""ONNX Runtime refuses these graphs too, so a copy that is wholly in fp32 judges them."""

import numpy as np
import onnx
import pytest

from enginesmith.doctor.proofs.stand_in import compute_in_float32
from enginesmith.doctor.repairs import repair_model
from tests.doctor.repairs.graphs import build, difference, random_inputs, run, write
from tests.support.builds import built, finding, needs_rtx

BODIES = {
    "half_first": "a = Add(x, full) r = Relu(a) y = MatMul(r, half)",
    "half_second": "a = MatMul(full, half) c = Cast<to = 10>(a) y = Mul(c, x)",
    "norm": "y = LayerNormalization(x, gain)",
    "choice": "m = Less(x, x) a = Where(m, x, full) j = Concat<axis = 0>(a, x) y = Sigmoid(j)",
}


@pytest.mark.parametrize("name", BODIES)
def test_mixed_operands_run_in_fp32(tmp_path, name):
    text = f"(float16[n,4] x, float[n,4] full) => (float16[k,4] y) {{ {BODIES[name]} }}"
    path = write(tmp_path, text, half=np.tri(4, dtype=np.float16), gain=(4,))
    result = repair_model(path, build(path), build, lambda *_: None, tmp_path)
    assert (result.failure, [one.code for one in result.findings]) == (None, ["operands_promoted"])
    stand_in = onnx.load(path)
    compute_in_float32(stand_in, {onnx.TensorProto.FLOAT16})
    onnx.save(stand_in, tmp_path / "fp32.onnx")
    inputs = random_inputs(path)
    actual = run(result.model, inputs)
    assert actual[0].dtype == np.float16
    assert difference(actual, run(tmp_path / "fp32.onnx", inputs), 5e-3) is None


@needs_rtx
def test_a_build_proves_the_repair(tmp_path):
    path = write(tmp_path, "(float16[n,4] x) => (float16[n,4] y) { y = MatMul(x, w) }", w=(4, 4))
    assert finding(built(tmp_path, path, "tensorrt"), "operands_promoted").repaired
