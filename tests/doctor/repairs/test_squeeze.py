"""A Squeeze with no axes."""

import pytest

from tests.support.builds import built, finding, needs_rtx, normal, save_graph
from tests.support.reference import Reference

# The middle axis has size 1 in every run, which only a run shows.
HIDDEN = "size = Shape<end = 1>(x) to = Concat<axis = 0>(size, rest) r = Reshape(x, to)"
PLAIN = "s = Squeeze(r) y = Reshape(s, rows)"
IN_A_BRANCH = """total = ReduceSum<keepdims = 0>(x) is_number = Equal(total, total)
    y = If<then_branch = t () => (float[n,8] a) { s = Squeeze(r) a = Reshape(s, rows) },
        else_branch = e () => (float[n,8] b) { b = Neg(x) }>(is_number)"""


@needs_rtx
@pytest.mark.parametrize("body", [PLAIN, IN_A_BRANCH], ids=["plain", "in a branch"])
def test_trial_runs_show_its_axes(tmp_path, body):
    text = f"""(float[n,8] x) => (float[n,8] y)
        <int64[2] rest = {{-1, 8}}, int64[2] rows = {{-1, 8}}> {{ {HIDDEN} {body} }}"""
    path = save_graph(tmp_path, text)
    result = built(tmp_path, path, "tensorrt", dims="n=1:2:4")
    assert finding(result, "squeeze_axes_named").repaired
    assert result.recipe["repairs"] == ["squeeze_axes_named 0=1"]
    for rows in (1, 4):
        feed = {"x": normal(rows, 8)}
        assert (Reference(result.onnx)(feed)["y"] == feed["x"]).all()
