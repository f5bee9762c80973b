"""What a build says of an engine that is wrong, or that cannot be compared."""

import numpy as np
import pytest

from enginesmith.backends.interface import RunError
from enginesmith.backends.onnxruntime import OrtEngine
from tests.builder.steps.test_default_profile import decoder
from tests.support.builds import (
    CASES,
    build,
    built,
    finding,
    needs_rtx,
    normal,
    open_engine,
    save_graph,
    warnings,
)

FAULTS = {
    "an error near 1": (lambda y: y[..., ::-1], False),
    "an overflow": (lambda y: np.where(y == y.max(), np.nan, y), False),
    "rows of zeros": (lambda y: y * (np.arange(len(y)) == 0)[:, None], False),
    "another shape": (lambda y: y[:, :-1], False),
    "rounding": (lambda y: y * 1.02, True),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_only_a_small_error_gets_the_advice_to_raise_the_tolerance(tmp_path, monkeypatch, fault):
    (spoil, is_small), run = FAULTS[fault], OrtEngine.run
    monkeypatch.setattr(OrtEngine, "run", lambda *arguments: {"y": spoil(run(*arguments)["y"])})
    text = "(float[n, 8] x) => (float[n, 8] y) { y = MatMul(x, w) }"
    result = build(tmp_path, save_graph(tmp_path, text, w=normal(8, 8)), "onnxruntime")
    assert result.verification.passed is False
    assert ("tolerance" in str(finding(result, "verification_failed").fix)) == is_small


def test_a_model_with_a_random_length_serves_as_unverified(tmp_path):
    text = """(float[1, n] x) => (float[1, m] y) <int64[1] zero = {0}, int64[1] one = {1}> {
        draw = RandomUniform<shape = [1], low = 1.0, high = 99.0>()
        times = Cast<to = 7>(draw) both = Concat<axis = 0>(one, times) y = Tile(x, both)
    }"""
    result = built(tmp_path, save_graph(tmp_path, text))
    assert result.verification.passed is None
    assert "random" in finding(result, "unverified").message


@needs_rtx
def test_a_repaired_quantized_graph_is_not_lowered_again(tmp_path):
    result = built(tmp_path, CASES / "dynamic_quantized.onnx", "tensorrt", precision="fp16")
    assert finding(result, "quantization_emulated").repaired
    assert "already quantized" in finding(result, "precision_unchanged").message


@pytest.mark.parametrize(("step", "expected"), [("NonZero", True), ("Shape", False)])
def test_a_size_that_the_data_sets_is_seen_behind_fixed_outputs(tmp_path, step, expected):
    text = f"(float[4] x) => (int64 y) {{ a = {step}(x) y = ReduceSum<keepdims = 0>(a) }}"
    signature = built(tmp_path, save_graph(tmp_path, text)).signature
    assert signature.has_data_dependent_sizes == expected


@pytest.mark.parametrize(("source", "expected"), [("Identity", True), ("Shape", False)])
def test_a_branch_on_values_is_told_from_one_on_shapes(tmp_path, source, expected):
    text = f"""(int64[n] x) => (int64[n] y) <int64 three = {{3}}> {{
        read = {source}(x) total = ReduceSum<keepdims = 0>(read) c = Greater(total, three)
        y = If<then_branch = t () => (int64[n] a) {{ a = Abs(x) }},
            else_branch = e () => (int64[n] b) {{ b = Neg(x) }}>(c)
    }}"""
    assert built(tmp_path, save_graph(tmp_path, text)).signature.branches_on_data == expected


def test_a_shape_that_cudnn_lacks_runs_on_the_cpu(tmp_path, monkeypatch):
    result = built(tmp_path, save_graph(tmp_path, "(float[n] x) => (float[n] y) { y = Neg(x) }"))
    engine = open_engine(result, tmp_path)

    def refuse(*_):
        raise RunError("OP not supported by CUDNN Frontend: HEURISTIC_QUERY_FAILED")

    monkeypatch.setattr(engine._session, "run", refuse)
    assert engine.run({"x": np.ones(1, np.float32)}, 0)["y"] == [-1]


@pytest.mark.parametrize("shortest", [2, 10**9], ids=["helps", "does not help"])
def test_a_retreat_from_tiny_sizes_keeps_the_added_profiles(tmp_path, monkeypatch, shortest):
    run = OrtEngine.run

    def failing(self, inputs, profile):
        if inputs["ids"].shape[1] < shortest and profile == 0:
            raise RunError("too short")
        return run(self, inputs, profile)

    monkeypatch.setattr(OrtEngine, "run", failing)
    result = build(tmp_path, decoder(tmp_path))
    if shortest == 2:
        assert warnings(result) == ["profile_narrowed"]
        assert [one.name for one in result.signature.profiles] == ["default", "decode", "prefill"]
    else:
        assert [one.code for one in result.findings] == ["engine_cannot_run"]
