"""A build whose answers TF32 spoils. ONNX Runtime stands in for the GPU, with its rounding."""

import json

import numpy as np
import onnx
import pytest

from enginesmith.backends.onnxruntime import OrtCompiler
from enginesmith.builder.job import RefitSource
from enginesmith.builder.steps.verify import exact_products
from enginesmith.doctor.proofs.rounding import with_rounded_products
from enginesmith.doctor.repairs import products
from tests.support.builds import build, built, finding, normal, open_engine, save_graph

# The two products are nearly equal, so that their difference is mostly rounding.
CANCELLING = """(float[n, 64] x) => (float[n, 64] y) {
    a = MatMul(x, w) b = MatMul(x, v) y = Sub(a, b) }"""
W = normal(64, 64)


@pytest.fixture(autouse=True)
def tf32(monkeypatch):
    compile = OrtCompiler.compile

    def rounding(self, model, *arguments, **options):
        rounded = with_rounded_products(model, model.with_suffix(".tf32.onnx"), is_half=False)
        return compile(self, rounded, *arguments, **options)

    monkeypatch.setattr(OrtCompiler, "compile", rounding)
    monkeypatch.setattr(exact_products, "TF32_BACKENDS", ("onnxruntime",))


def cancelling(folder, gap):
    return save_graph(folder, CANCELLING, w=W, v=W * np.float32(1 + gap))


def test_a_model_that_amplifies_rounding_gets_split_products(tmp_path):
    result = built(tmp_path, cancelling(tmp_path, 0.01), tolerance=0.01)
    assert finding(result, "products_split").repaired
    x = normal(3, 64, seed=5)
    right = x.astype(float) @ (W - W * np.float32(1.01))
    given = open_engine(result, tmp_path).run({"x": x}, 0)["y"]
    assert np.abs(given - right).max() < 0.001 * np.abs(right).max()


def test_a_refit_splits_the_products_of_its_new_weights(tmp_path):
    first = built(tmp_path, cancelling(tmp_path, 0.01), tolerance=0.01, refit=True)
    source = RefitSource(first.engine, first.signature, first.recipe)
    second = built(tmp_path, cancelling(tmp_path, 0.001), source=source, tolerance=0.01, refit=True)
    x = normal(3, 64, seed=5)
    right = x.astype(float) @ (W - W * np.float32(1.001))
    given = open_engine(second, tmp_path).run({"x": x}, 0)["y"]
    assert np.abs(given - right).max() < 0.01 * np.abs(right).max()
    assert "Sub" in [node.op_type for node in onnx.load(second.onnx).graph.node[:-1]]


def test_a_split_that_the_runtime_gets_wrong_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr(products, "_head", lambda edit, value: edit.op("Exp", value))
    result = build(tmp_path, cancelling(tmp_path, 0.01), tolerance=0.01)
    assert [one.code for one in result.findings if one.severity != "info"] == [
        "verification_failed"
    ]
    assert max(one.relative_error for one in result.verification.outputs) < 0.3


def test_an_ordinary_model_keeps_its_products(tmp_path):
    assert built(tmp_path, cancelling(tmp_path, 1), tolerance=0.01).recipe["repairs"] == []


@pytest.mark.parametrize(("factor", "is_split"), [(1.03, True), (-1, False)])
def test_rounding_is_ruled_out_only_for_an_example_that_nearly_matches(tmp_path, factor, is_split):
    path, examples, x = cancelling(tmp_path, 1), tmp_path / "examples.json", 9 * normal(1, 64)
    reply = {"outputs": {"y": {"data": (-factor * x @ W).tolist()}}}
    examples.write_text(json.dumps([{"request": {"inputs": {"x": x.tolist()}}, "reply": reply}]))
    result = build(tmp_path, path, "onnxruntime", examples=examples, tolerance=0.01)
    assert finding(result, "example_differs").severity == "error"
    assert any(one.code == "products_split" for one in result.findings) == is_split
