"""The forms of opset 23's Attention that are expanded before they can crash the compiler."""

import pytest

from enginesmith.doctor.diagnosis.pitfalls import preventive_steps
from enginesmith.doctor.graph.outline import Outline
from tests.doctor.repairs.graphs import write


@pytest.mark.parametrize(
    ("body", "steps"),
    [
        ("k = Neg(x) v = Abs(x) y = Attention(x, k, v)", []),
        ("q = Relu(x) k = Relu(x) y = Attention(q, k, x)", ["operators_expanded Attention"]),
        ("q = Neg(x) y = Attention(q, x, x)", ["operators_expanded Attention"]),
        (
            "q = Transpose(x) k = Transpose(x) v = Abs(x) y = Attention(q, k, v)",
            ["operators_expanded Attention"],
        ),
    ],
)
def test_one_tensor_that_is_read_twice_is_found(tmp_path, body, steps):
    path = write(tmp_path, f"(float16[8,8,8,8] x) => (float16[8,8,8,8] y) {{ {body} }}", 23)
    assert preventive_steps(Outline(path), is_rtx=True) == steps
