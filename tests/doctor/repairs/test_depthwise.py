"""Depthwise convolutions that TensorRT-RTX gets wrong before a Transpose."""

import pytest

from enginesmith.doctor.diagnosis.pitfalls import preventive_steps
from enginesmith.doctor.graph.outline import Outline
from enginesmith.doctor.repairs import apply_proved
from tests.doctor.repairs.graphs import difference, ops, random_inputs, run, write

TURNED = "g = Sigmoid(c) m = Mul(c, g) y = Transpose<perm = [0, 3, 2, 1]>(m)"


def model(folder, convolution, kernel=(4, 1, 1, 3), rest=TURNED, opset=18):
    text = f"(float[n,4,2,16] x) => (float[?,?,?,?] y) {{ c = {convolution} {rest} }}"
    return write(folder, text, opset, w=kernel, b=(kernel[0],), mix=(4, 4, 1, 1))


def prevented(path):
    return apply_proved(path, preventive_steps(Outline(path), True), lambda *_: None, path.parent)


@pytest.mark.parametrize(
    ("convolution", "taps"),
    [
        ("Conv<group = 4, pads = [0, 3, 0, 3]>(x, w)", 7),
        ("Conv<group = 4>(x, w, b)", 2),
        ("Conv<group = 4, pads = [1, 4, 0, 1], dilations = [3, 2]>(x, w, b)", 5),
        ('Conv<group = 4, auto_pad = "SAME_UPPER">(x, w)', 4),
        ('Conv<group = 4, auto_pad = "SAME_LOWER">(x, w)', 4),
        ('Conv<group = 4, auto_pad = "VALID">(x, w)', 3),
    ],
)
@pytest.mark.parametrize("opset", [9, 18])
def test_the_shifted_sum_gives_the_convolutions_answers(tmp_path, convolution, taps, opset):
    path = model(tmp_path, convolution, (4, 1, 1, taps), opset=opset)
    unrolled = prevented(path).model
    assert "Conv" not in ops(unrolled)
    inputs = random_inputs(path)
    assert difference(run(unrolled, inputs), run(path, inputs), 1e-5) is None
    assert preventive_steps(Outline(path), is_rtx=False) == []


@pytest.mark.parametrize(
    ("convolution", "kernel", "rest"),
    [
        ("Conv<group = 4>(x, w)", (4, 1, 2, 3), TURNED),
        ("Conv<group = 4>(x, w)", (8, 1, 1, 3), TURNED),
        ("Conv(x, w)", (4, 4, 1, 3), TURNED),
        ("Conv<group = 4>(x, w)", (4, 1, 1, 3), "m = Conv(c, mix) y = Transpose(m)"),
    ],
)
def test_other_convolutions_are_left(tmp_path, convolution, kernel, rest):
    assert prevented(model(tmp_path, convolution, kernel, rest)).steps == []


def test_only_the_convolution_before_the_transpose_is_unrolled(tmp_path):
    rest = "last = Conv<group = 4>(c, w) y = Transpose(last)"
    (finding,) = prevented(model(tmp_path, "Conv<group = 4>(x, w)", rest=rest)).findings
    assert (finding.node, "make_c" in finding.message) == ("make_last", False)
