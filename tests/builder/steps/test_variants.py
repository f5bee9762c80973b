"""Other files of the kinds in tests/cases, and faults that come together."""

import numpy as np
import onnx
import pytest

from tests.support.builds import (
    BACKENDS,
    CASES,
    build,
    built,
    finding,
    needs_rtx,
    normal,
    open_engine,
    save_graph,
)

INDICES = {
    "argmax": "(int64[n] y) { m = MatMul(x, w) y = ArgMax<axis = 1, keepdims = 0>(m) }",
    "topk": "(int64[n, 2] y) <int64[1] k = {2}> { m = MatMul(x, w) v, y = TopK(m, k) }",
    "turned": "(int64[n] y) { m = MatMul(x, w) t = Transpose(m) y = ArgMax<keepdims = 0>(t) }",
}


def errors(result):
    return [(one.code, one.node) for one in result.findings if one.severity == "error"]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("classes", [3, 10])
@pytest.mark.parametrize("kind", INDICES)
def test_indices_as_outputs_are_batched(tmp_path, backend, kind, classes):
    model = save_graph(tmp_path, f"(float[n, 4] x) => {INDICES[kind]}", w=normal(4, classes))
    assert built(tmp_path, model, backend).signature.batchable


def flattening(folder, declared):
    text = f"""(float[n, 2, 3] x) => (float[{declared}] y) <int64[2] flat = {{1, -1}}> {{
        r = Reshape(x, flat) y = Softmax(r) }}"""
    return save_graph(folder, text)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("declared", ["n, 6", "n, other", "1, 6"])
def test_a_batch_that_is_flattened_into_one_row_is_repaired(tmp_path, backend, declared):
    result = built(tmp_path, flattening(tmp_path, declared), backend)
    assert [one.code for one in result.findings if one.repaired] == ["batch_unbaked"]
    assert result.signature.batchable
    if backend == "onnxruntime":
        y = open_engine(result, tmp_path).run({"x": normal(4, 2, 3)}, 0)["y"]
        np.testing.assert_allclose(y.sum(1), np.ones(4), rtol=1e-5)


def test_a_model_that_says_it_returns_one_row_is_left_alone(tmp_path):
    result = built(tmp_path, flattening(tmp_path, "1, all"))
    assert not any(one.repaired for one in result.findings)
    assert not result.signature.batchable


@needs_rtx
def test_a_type_that_tensorrt_lacks_does_not_hide_a_missing_plugin(tmp_path):
    text = """(uint8[n, 4, 4] x) => (float[n, 4, 4] y) {
        t = Transpose<perm = [0, 2, 1]>(x) f = Cast<to = 1>(t) [warp] y = acme.Warp(f) }"""
    assert ("missing_plugin", "warp") in errors(
        build(tmp_path, save_graph(tmp_path, text), "tensorrt")
    )


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("[sum] y = Add(x, ghost)", "'ghost'"),
        ("[sum] a = Add(x, y) [sum] y = Relu(a)", "own result"),
    ],
)
def test_broken_wiring_is_named(tmp_path, backend, body, words):
    model = save_graph(tmp_path, f"(float[n, 4] x) => (float[n, 4] y) {{ {body} }}")
    result = build(tmp_path, model, backend)
    assert errors(result) == [("invalid_graph", "sum")]
    assert words in result.error


@pytest.mark.parametrize("backend", BACKENDS)
def test_inputs_that_disagree_on_the_batch_are_not_called_baked_in(tmp_path, backend):
    model = save_graph(
        tmp_path, "(float[a, 4] x, float[b, 4] z) => (float[n, 4] y) { y = Add(x, z) }"
    )
    result = build(tmp_path, model, backend, dims="a=2:4:8,b=2:4:6")
    assert [code for code, _ in errors(result)] == ["profile_unrunnable"]


@needs_rtx
def test_the_fix_for_no_outputs_works_when_pasted(tmp_path):
    fix = finding(build(tmp_path, CASES / "no_outputs.onnx", "tensorrt"), "no_outputs").fix
    model = onnx.load(CASES / "no_outputs.onnx")
    exec(fix.partition(": ")[2], {"model": model, "onnx": onnx})
    onnx.save(model, tmp_path / "mended.onnx")
    assert built(tmp_path, tmp_path / "mended.onnx", "tensorrt").signature.outputs


@needs_rtx
def test_a_scatter_that_accumulates_is_named(tmp_path):
    text = """(float[4] x, int64[4] at) => (float[4] y) {
        [plain] p = ScatterElements(x, at, x)
        [adding] y = ScatterElements<reduction = "add">(p, at, x) }"""
    result = build(tmp_path, save_graph(tmp_path, text), "tensorrt")
    assert (result.error, finding(result, "scatter_split").node) == (None, "adding")
