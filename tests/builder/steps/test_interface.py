"""Which inputs and outputs a build shows: stored defaults, strings and ZipMap."""

import numpy as np
import onnx
import pytest

from enginesmith.verification.cases import read_cases
from tests.support import models
from tests.support.builds import (
    build,
    built,
    finding,
    needs_rtx,
    normal,
    open_engine,
    save_graph,
)
from tests.support.reference import Reference

LAYER = "(float[n, 4] x, {}) => (float[n, 4] y) {{ h = MatMul(x, w)  y = Add(h, b) }}"
BEST = """(float[n, 8] x, int64[1] k) => (float[n, ?] y) <int64[1] k = {2}> {
    y, places = TopK(x, k)
}"""


def saved(folder, model):
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def optional(result):
    return [spec.name for spec in result.signature.inputs if spec.optional]


@needs_rtx
@pytest.mark.parametrize("precision", ["model", "fp16"])
def test_tensorrt_takes_defaults_as_inputs(tmp_path, precision):
    model = saved(tmp_path, models.with_defaults())
    result = built(tmp_path, model, "tensorrt", precision=precision)
    assert optional(result) == ["gain", "state"]
    assert result.signature.batchable
    assert result.signature.defaults["state"].array().tolist() == [[10, 20]]
    compiled = onnx.load(result.onnx, format="protobuf")
    assert not {"gain", "state"} & {tensor.name for tensor in compiled.graph.initializer}
    ones = np.ones((1, 2), np.float32)
    inputs = {"x": ones, "gain": np.array(5, np.float32), "state": ones}
    assert Reference(compiled)(inputs)["y"].tolist() == [[6, 6]]
    # An engine that ignored the value would fail its verification.
    cases, _ = read_cases(result.reference, result.signature)
    assert {bool(case.inputs["gain"] != 2) for case in cases} == {True}


@pytest.mark.parametrize(
    ("listed", "names"), [("float[4] b", ["x", "b"]), ("float[4, 4] w, float[4] b", ["x"])]
)
def test_listed_weights_stay_weights(tmp_path, listed, names):
    model = save_graph(tmp_path, LAYER.format(listed), w=normal(4, 4), b=normal(4))
    assert [spec.name for spec in built(tmp_path, model).signature.inputs] == names


@pytest.mark.parametrize(("size", "names"), [(2**16, ["b"]), (2**16 + 1, [])])
def test_the_largest_default(tmp_path, size, names):
    text = f"(float[n, 1] x, float[{size}] b) => (float[n, {size}] y) {{ y = Add(x, b) }}"
    result = built(tmp_path, save_graph(tmp_path, text, b=normal(size)), dims="n=1:1:2")
    assert optional(result) == names
    assert result.signature.batchable


@needs_rtx
def test_tensorrt_keeps_a_default_that_sets_shapes(tmp_path):
    result = built(tmp_path, save_graph(tmp_path, BEST), "tensorrt")
    assert optional(result) == []
    assert finding(result, "default_fixed").input == "k"


def test_a_default_settles_a_size_that_only_it_has(tmp_path):
    text = "(float[n, 3] x, float[k] b) => (float[n, 3] y) { y = Add(x, b) }"
    signature = built(tmp_path, save_graph(tmp_path, text, b=normal(3))).signature
    assert [spec.shape for spec in signature.inputs] == [(-1, 3), (3,)]
    assert signature.batchable


def test_a_default_that_names_an_axis_forbids_batching(tmp_path):
    text = "(float[n, 4] x, int64 axis) => (float[n, 4] y) <int64 axis = {1}> {y = CumSum(x, axis)}"
    result = built(tmp_path, save_graph(tmp_path, text))
    assert optional(result) == ["axis"]
    assert not result.signature.batchable


def test_a_default_is_not_taken_for_a_fixed_batch(tmp_path):
    text = "(float[1, 4] x, float[1] k) => (float[1, 4] y) <float[1] k = {2}> { y = Mul(x, k) }"
    result = built(tmp_path, save_graph(tmp_path, text), dynamic_batch=True)
    assert finding(result, "default_fixed").input == "k"
    assert result.signature.batchable


@needs_rtx
def test_tensorrt_refuses_strings_and_the_fallback_serves_them(tmp_path):
    model = saved(tmp_path, models.word_classifier("classlabels_int64s = [7, 3]"))
    error = finding(build(tmp_path, model, "tensorrt"), "unsupported_io_type")
    assert error.input == "text"
    assert error.fix.rebuild_options() == {"fallback": "true"}
    result = built(tmp_path, model, "tensorrt", fallback=True)
    assert result.signature.labels == {"output_probability": ["7", "3"]}
    outputs = open_engine(result, tmp_path).run({"text": np.array(["good"], object)}, 0)
    assert outputs["output_label"].tolist() == [3]
    assert outputs["output_probability"].tolist() == [[0, 1]]


def test_padding_that_is_counted_as_a_word_forbids_batching(tmp_path):
    result = built(tmp_path, saved(tmp_path, models.word_classifier(pad="bad")))
    assert not result.signature.batchable


def test_each_column_is_tried_on_its_own_categories(tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17, "ai.onnx.ml" : 1]>
        g (string[n, 1] hue, string[n, 1] size) => (float[n, 2] y, float[n, 2] z)
        <int64 first = {0}, int64 second = {1}> {
            table = Concat <axis = 1> (hue, size)
            left = Gather <axis = 1> (table, first)
            right = Gather <axis = 1> (table, second)
            y = ai.onnx.ml.OneHotEncoder <cats_strings = ["red", "blue"], zeros = 0> (left)
            z = ai.onnx.ml.OneHotEncoder <cats_strings = ["S", "XL"], zeros = 0> (right)
        }""")
    result = built(tmp_path, saved(tmp_path, model))
    assert result.verification.passed
    assert result.signature.batchable
