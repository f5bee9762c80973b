"""Batching and padding are allowed only where they leave every answer unchanged."""

import numpy as np
import pytest

from enginesmith.backends.interface import RunError
from enginesmith.backends.onnxruntime import OrtEngine
from enginesmith.core.signature import Padding
from enginesmith.doctor.proofs.reference import Reference
from enginesmith.verification.engine import verify_engine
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
    save_sample,
)

CONSTANTS = """<float tiny = {1e-6}, float tinier = {1e-20}, float ten = {10}, float zero = {0},
    int64[1] rows = {0}, int64 first = {0}, int64 one = {1}, int64 four = {4},
    float huge = {1e30}>"""
DEPENDENT = {
    "slight mean": "m = ReduceMean(x, rows) s = Mul(m, tiny) y = Add(x, s)",
    "mean below rounding": "m = ReduceMean(x, rows) s = Mul(m, tinier) y = Add(x, s)",
    "max past a threshold": "m = ReduceMax(x, rows) s = Max(m, ten) y = Div(x, s)",
    "min past a threshold": "m = ReduceMin(x, rows) t = Neg(ten) s = Min(m, t) y = Div(x, s)",
    "only through NaN": "m = ReduceSum(x, rows) s = Mul(m, zero) y = Add(x, s)",
    "a rare value, only past 4 rows": """s = Shape(x) k = Gather(s, first) r = Range(first, k, one)
        i = Mod(r, four) p = Gather(x, i) c = Greater(p, huge) y = Where(c, p, x)""",
    "earlier rows": "y = CumSum(x, first)",
    "softmax over rows": "y = Softmax<axis = 0>(x)",
    "dynamic quantization": "q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)",
    "batch size": "s = Shape<end = 1>(x) f = Cast<to = 1>(s) y = Div(x, f)",
    "batch size, for a rare value": """s = Shape<end = 1>(x) f = Cast<to = 1>(s) c = Equal(x, huge)
        y = Where(c, f, x)""",
    "position": "e = EyeLike(x) y = Add(x, e)",
    "no row per input": "y = Flatten<axis = 0>(x)",
    "random": "r = RandomNormalLike(x) y = Add(x, r)",
}


def rowwise(folder, body):
    return save_graph(folder, f"(float[n, 4] x) => (float[a, b] y) {CONSTANTS} {{ {body} }}")


@pytest.mark.parametrize("kind", DEPENDENT)
def test_dependent_rows_are_not_batched(tmp_path, kind):
    result = built(tmp_path, rowwise(tmp_path, DEPENDENT[kind]))
    assert not result.signature.batchable
    assert finding(result, "not_batchable").severity == "info"


def test_independent_rows_are_batched_unless_that_is_off(tmp_path):
    model = rowwise(tmp_path, "s = Softmax(x) y = Log(s)")
    assert built(tmp_path, model).signature.batchable
    assert not built(tmp_path, model, batching="off").signature.batchable


@pytest.mark.parametrize(
    ("body", "batchable"),
    [
        ("y = Relu(x)", True),
        (DEPENDENT["slight mean"], False),
        ("i = IsInf(x) f = Cast<to = 1>(i) m = ReduceMax(f) y = Sub(x, m)", False),
        (DEPENDENT["batch size, for a rare value"], False),
    ],
)
def test_with_no_reference_the_engine_itself_is_tested(tmp_path, monkeypatch, body, batchable):
    def refuse(self, model):
        raise RunError("acme:Swirl is not a registered function/op")

    monkeypatch.setattr(Reference, "load", refuse)
    result = built(tmp_path, rowwise(tmp_path, body))
    assert result.signature.batchable == batchable
    assert (result.verification.passed, result.reference) == (None, None)
    assert "Swirl" in finding(result, "unverified").message


def test_inputs_share_one_batch_name_only_if_they_share_a_batch(tmp_path):
    text = "(float[a, 4] x, float[b, 4] z) => (float[a, 4] y, float[b, 4] w) { y = Relu(x) w = %s }"
    tied = built(tmp_path, save_graph(tmp_path, text % "Add(x, z)")).signature
    assert tied.batchable
    assert {spec.dim_names[0] for spec in tied.inputs} == {"batch"}
    assert not built(tmp_path, save_graph(tmp_path, text % "Relu(z)")).signature.batchable


@pytest.mark.parametrize("backend", BACKENDS)
def test_dynamic_batch_frees_a_fixed_export(tmp_path, backend):
    result = built(tmp_path, CASES / "refit_conv_pool.onnx", backend, dynamic_batch=True)
    assert result.signature.inputs[0].shape == (-1, 3, 16, 16)
    assert result.signature.outputs[0].shape == (-1, 8, 1, 1)
    assert result.signature.batchable
    assert finding(result, "batch_freed").repaired


def test_dynamic_batch_is_refused_where_rows_would_mix(tmp_path):
    text = "(float[1, 4] x) => (float[1, 4] y) { m = ReduceMax(x) y = Div(x, m) }"
    result = build(tmp_path, save_graph(tmp_path, text), dynamic_batch=True)
    assert finding(result, "batch_not_freed").severity == "error"
    assert not any(one.repaired for one in result.findings)


def pooled(folder, mask_name="seq", pooling="ReduceSum"):
    text = f"""(int64[n, seq] ids, int64[n, {mask_name}] mask)
        => (float[n, seq, 4] each, float[n, 4] all)
        <int64[1] last = {{2}}, int64[1] along = {{1}}> {{
        each = Gather(table, ids)
        f = Cast<to = 1>(mask)
        weights = Unsqueeze(f, last)
        kept = Mul(each, weights)
        all = {pooling}<keepdims = 0>(kept, along)
    }}"""
    return save_graph(folder, text, table=normal(50, 4))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("mask_name", ["seq", "unk__2"])
def test_padding_finds_its_axes_and_the_missing_fill(tmp_path, backend, mask_name):
    result = built(tmp_path, pooled(tmp_path, mask_name), backend, pad="ids:7")
    assert result.signature.padding == Padding(
        {"ids": 7, "mask": 0}, {"ids": 1, "mask": 1}, {"each": (1,), "all": ()}
    )
    assert len({spec.dim_names[1] for spec in result.signature.inputs}) == 1
    assert "'mask'" in finding(result, "padding_proved").message


@needs_rtx
@pytest.mark.parametrize("wrong", [None, (1, 16), (4, 32), (8, 64)])
def test_an_engine_that_is_wrong_only_between_its_corners_fails(tmp_path, wrong):
    options = {"pad": "ids:0,mask:0", "dims": "n=1:2:8,seq=1:40:100"}
    result = built(tmp_path, pooled(tmp_path), "tensorrt", **options)

    class Miscompiled(OrtEngine):
        def lane_bytes(self, run_shape):
            return 1

        def run(self, inputs, profile):
            outputs = super().run(inputs, profile)
            outputs["each"][-1, -1, -1] += inputs["ids"].shape == wrong
            return outputs

    engine = Miscompiled(result.onnx, result.signature)
    verification = verify_engine(engine, result.signature, result.reference)
    assert verification.passed == (wrong is None)
    assert wrong is None or f"at the shape {list(wrong)}, output 'each'" in verification.reason


@pytest.mark.parametrize("mask_name", ["seq", "unk__2"])
def test_padding_is_tried_unasked_unless_it_is_off(tmp_path, mask_name):
    model = pooled(tmp_path, mask_name)
    assert built(tmp_path, model).signature.padding.fills == {"ids": 0, "mask": 0}
    assert built(tmp_path, model, pad="OFF").signature.padding is None


@pytest.mark.parametrize(
    "body",
    [
        "y = ReduceMean(x, along)",
        "y = ReduceMax(x, along)",
        "y = ReduceMin(x, along)",
        "m = ReduceMin(x, along) y = Max(m, ten)",
        "y = Softmax(x)",
    ],
)
def test_padding_that_some_values_would_show_is_left_out(tmp_path, body):
    text = f"""(float[n, l] x) => (float[n, k] y)
        <int64[1] along = {{1}}, float ten = {{10}}> {{ {body} }}"""
    result = built(tmp_path, save_graph(tmp_path, text), dims="l=30:64:128")
    assert (result.signature.batchable, result.signature.padding) == (True, None)
    assert finding(result, "not_padded").severity == "info"


def classifier(folder, head, count):
    """It says no to all but one rare word."""
    text = f"""(int64[n, l] ids, int64[n, l] mask) => (y) <int64[1] along = {{1}},
        int64[1] last = {{2}}, float[2] bias = {{20, -20}}, int64 one = {{1}},
        float zero = {{0}}> {{
        words = Gather(table, ids) f = Cast<to = 1>(mask) shown = Unsqueeze(f, last)
        kept = Mul(words, shown) total = ReduceSum<keepdims = 0>(kept, along)
        size = Shape<start = 1>(ids) padded = Cast<to = 1>(size) real = ReduceSum(f, along)
        mean = Div(total, {count}) logits = Add(mean, bias) {head}
    }}"""
    table = normal(3000, 2)
    table[777] = -90, 90
    return save_graph(folder, text, table=table)


HEADS = {
    "probabilities": "y = Sigmoid(logits)",
    "one class": "p = Softmax(logits) y = Gather<axis = 1>(p, one)",
    "a label": "p = Softmax(logits) y = ArgMax<axis = 1>(p)",
    "a flag": "y = Greater(logits, zero)",
}


@pytest.mark.parametrize("head", HEADS)
def test_padding_is_judged_by_the_logits_behind_a_sure_answer(tmp_path, head):
    result = built(tmp_path, classifier(tmp_path, HEADS[head], "padded"))
    assert (result.signature.batchable, result.signature.padding) == (True, None)
    assert "inner value 'logits'" in finding(result, "not_padded").message


def test_a_sure_classifier_that_heeds_its_mask_is_padded(tmp_path):
    padding = built(tmp_path, classifier(tmp_path, HEADS["a label"], "real")).signature.padding
    assert padding.output_axes == {"y": ()}


def test_a_model_that_changes_past_a_length_is_not_padded(tmp_path):
    text = """(int64[n, l] ids) => (float[n, l, 4] y) <int64 trained = {400}> {
        words = Gather(table, ids) size = Shape<start = 1>(ids) past = Greater(size, trained)
        shift = Cast<to = 1>(past) y = Add(words, shift)
    }"""
    result = built(tmp_path, save_graph(tmp_path, text, table=normal(50, 4)))
    assert "to 512" in finding(result, "not_padded").message


@pytest.mark.parametrize(("options", "severity"), [({}, "info"), ({"pad": "x:0"}, "warning")])
def test_a_length_that_only_a_rare_value_shows_is_not_padded(tmp_path, options, severity):
    text = """(float[n, l] x) => (float[n, l] y) <float rare = {-999}> {
        size = Shape<start = 1>(x) f = Cast<to = 1>(size) c = Equal(x, rare) flag = Cast<to = 1>(c)
        shift = Mul(flag, f) y = Add(x, shift)
    }"""
    result = built(tmp_path, save_graph(tmp_path, text), **options)
    assert (result.signature.batchable, result.signature.padding) == (True, None)
    assert finding(result, "not_padded").severity == severity
    assert "can depend on the padded length" in finding(result, "not_padded").message


def test_padded_data_that_only_a_rare_value_chooses_is_not_padded(tmp_path):
    text = """(float[n, l] x) => (float[n, l] y) <float rare = {-999}, int64[1] along = {1}> {
        least = ReduceMin(x, along) c = Equal(x, rare) y = Where(c, least, x)
    }"""
    result = built(tmp_path, save_graph(tmp_path, text))
    assert (result.signature.batchable, result.signature.padding) == (True, None)
    assert "inner value 'least'" in finding(result, "not_padded").message


def test_padding_that_spoils_one_place_in_hundreds_is_left_out(tmp_path):
    text = """(float[n, 1, l] x) => (float[n, 1, l] y) <float[1] b = {1}, float zero = {0}> {
        m = Conv<pads = [1, 1]>(x, k, b) over = Greater(m, zero) kept = Where(over, m, b)
        y = Conv<pads = [1, 1]>(kept, k)
    }"""
    result = built(tmp_path, save_graph(tmp_path, text, k=normal(1, 1, 3)), dims="l=300:400:500")
    assert "in 2 of 608 values" in finding(result, "not_padded").message


def test_a_mask_that_marks_the_hidden_places_is_filled_with_ones(tmp_path):
    text = """(float[n, l] x, bool[n, l] padding_mask) => (float[n, 1] y)
        <int64[1] along = {1}, float low = {-1e9}> {
        kept = Where(padding_mask, low, x)
        y = ReduceMax(kept, along)
    }"""
    sample = save_sample(tmp_path, x=normal(2, 9), padding_mask=np.zeros((2, 9), bool))
    padding = built(tmp_path, save_graph(tmp_path, text), sample=sample).signature.padding
    assert padding.fills == {"x": 0, "padding_mask": 1}


def test_a_padded_request_gets_its_own_answer(tmp_path):
    engine = open_engine(built(tmp_path, pooled(tmp_path), pad="ids:0,mask:0"), tmp_path)
    plain = engine.run({"ids": np.array([[3, 4]]), "mask": np.array([[1, 1]])}, 0)
    padded = engine.run({"ids": np.array([[3, 4, 0]]), "mask": np.array([[1, 1, 0]])}, 0)
    np.testing.assert_array_equal(plain["all"], padded["all"])


@pytest.mark.parametrize(
    ("pooling", "pad", "code"),
    [
        ("ReduceSum", "ids:0,mask:1", "padding_changes_answers"),
        ("ReduceMean", "ids:0,mask:0", "padding_changes_answers"),
        ("ReduceSum", "ids:50,mask:0", "padding_impossible"),
        ("ReduceSum", "ids:0.5,mask:0", "padding_impossible"),
        ("ReduceSum", "tokens:0", "unknown_input"),
    ],
)
def test_unsafe_padding_fails_the_build(tmp_path, pooling, pad, code):
    result = build(tmp_path, pooled(tmp_path, pooling=pooling), pad=pad)
    assert result.error
    assert finding(result, code).fix
