import numpy as np
import pytest

from enginesmith.backends.interface import CompileError, Problem
from enginesmith.core.profiles import Range
from tests.support.builds import (
    BACKENDS,
    CASES,
    build,
    built,
    finding,
    needs_rtx,
    normal,
    pasted_profiles,
    save_graph,
    save_sample,
)


def encoder(folder, positions=40):
    text = """(int64[batch, seq] ids) => (float[batch, seq, 4] y)
        <int64 zero = {0}, int64 one = {1}> {
        narrow = Cast<to = 6>(ids)
        words = Gather(table, narrow)
        shape = Shape(ids)
        length = Gather(shape, one)
        places = Range(zero, length, one)
        [position] extra = Gather(positions, places)
        y = Add(words, extra)
    }"""
    return save_graph(folder, text, table=normal(50, 4), positions=normal(positions, 4))


@needs_rtx
def test_default_stops_at_the_position_table_and_adds_batch_one(tmp_path):
    result = built(tmp_path, encoder(tmp_path), "tensorrt")
    wide, lone = result.signature.profiles
    assert wide.inputs["ids"] == Range((1, 1), (8, 32), (32, 40))
    assert (lone.name, lone.added, lone.inputs["ids"].max) == ("default", True, (1, 40))
    assert result.signature.inputs[0].bounds == (-50, 49)
    assert "batch=1:8:32" in finding(result, "default_profile").message


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("positions", [40, 512, 700, 5000])
def test_a_length_ends_at_the_last_position(tmp_path, backend, positions):
    profile = built(tmp_path, encoder(tmp_path, positions), backend).signature.profiles[0]
    assert profile.inputs["ids"].max[1] == positions


def test_onnxruntime_leaves_a_length_with_no_limit_unbounded(tmp_path):
    model = save_graph(tmp_path, "(float[n, l] x) => (float[n, l] y) { y = Relu(x) }")
    assert built(tmp_path, model).signature.profiles[0].inputs["x"].max == (32, -1)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_profile_past_the_table_is_refused_with_one_that_builds(tmp_path, backend):
    model = encoder(tmp_path)
    error = finding(build(tmp_path, model, backend, dims="seq=1:16:64"), "profile_unrunnable")
    assert (error.node, error.op) == ("position", "Gather")
    result = built(tmp_path, model, backend, profiles=pasted_profiles(error.fix))
    assert result.signature.profiles[0].inputs["ids"] == Range((1, 1), (8, 16), (32, 40))


@needs_rtx
@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("profile_not_multiple", "x:1x3x17x17"),
        ("profile_vs_static_dim", "x:2x3x32x32"),
        ("profile_vs_static_dim", "x:3x16x16"),
        ("dynamic_channels", "x:1x4x16x16"),
        ("shape_tensor_input", "x:1x1x8x8"),
    ],
)
def test_corrected_profiles_build(tmp_path, name, shapes):
    model = CASES / f"{name}.onnx"
    error = build(tmp_path, model, "tensorrt", opt_shapes=shapes).findings[0]
    assert error.severity == "error"
    assert build(tmp_path, model, "tensorrt", profiles=pasted_profiles(error.fix)).error is None


def test_unknown_names_list_the_real_ones(tmp_path):
    model = encoder(tmp_path)
    assert (
        "'batch', 'seq'" in finding(build(tmp_path, model, dims="n=2"), "unknown_dimension").message
    )
    assert "'ids'" in finding(build(tmp_path, model, opt_shapes="x:1x2"), "unknown_input").message


@needs_rtx
def test_added_profiles_follow_all_stated_ones(tmp_path):
    profiles = {
        "short": {"ids": {"min": [1, 1], "opt": [2, 4], "max": [4, 8]}},
        "bulk": {"ids": {"min": [4, 8], "opt": [8, 16], "max": [8, 40]}},
    }
    result = built(tmp_path, encoder(tmp_path), "tensorrt", profiles=profiles)
    found = [(profile.name, profile.added) for profile in result.signature.profiles]
    assert found == [("short", False), ("bulk", False), ("short", True)]


@pytest.mark.parametrize("backend", BACKENDS)
def test_trtexec_values_are_taken_for_a_shape_tensor(tmp_path, backend):
    shapes = {"min_shapes": "out_size:4x4", "opt_shapes": "out_size:8x8"}
    model = CASES / "shape_tensor_input.onnx"
    signature = built(tmp_path, model, backend, max_shapes="out_size:16x16", **shapes).signature
    assert signature.inputs[1].is_shape_tensor
    assert signature.profiles[0].inputs == {
        "x": Range((1, 1, 8, 8), (1, 1, 8, 8), (1, 1, 8, 8)),
        "out_size": Range((4, 4), (8, 8), (16, 16), values=True),
    }


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_scalar_input_has_a_range_and_holds_for_a_whole_batch(tmp_path, backend):
    model = save_graph(tmp_path, "(float[n, 4] x, float t) => (float[n, 4] y) { y = Div(x, t) }")
    signature = built(tmp_path, model, backend).signature
    assert signature.profiles[0].inputs["t"] == Range((), (), ())
    assert (signature.batchable, signature.inputs[1].batch_axis) == (True, None)


@pytest.mark.parametrize("backend", BACKENDS)
def test_names_that_do_not_bind_are_dropped(tmp_path, backend):
    text = """(float[n, seq] a, float[n, seq] b) => (float[n, both] y) {
        y = Concat<axis = 1>(a, b)
    }"""
    shapes = "a:2x3,b:2x5"
    for options in ({}, {"opt_shapes": shapes}):
        signature = built(tmp_path, save_graph(tmp_path, text), backend, **options).signature
        assert [spec.dim_names for spec in signature.inputs] == [("n", None), ("n", None)]


def test_a_size_that_only_a_weight_shows_is_found(tmp_path):
    text = "(float[n, features] x) => (float[n, features] y) { y = Add(x, bias) }"
    result = built(tmp_path, save_graph(tmp_path, text, bias=normal(37)))
    assert result.signature.profiles[0].inputs["x"].opt == (8, 37)
    assert result.verification.passed


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_baked_batch_that_no_repair_frees(tmp_path, backend):
    text = "(float[n, 4] x) => (float[n, 6] y) { [join] y = Concat<axis = 1>(x, pair) }"
    model = save_graph(tmp_path, text, pair=normal(2, 2))
    result = built(tmp_path, model, backend)
    assert result.signature.profiles[0].inputs["x"] == Range((2, 4), (2, 4), (2, 4))
    assert finding(result, "profile_pinned").node == "join"
    assert not result.signature.batchable
    assert finding(build(tmp_path, model, backend, dims="n=1:2:4"), "batch_baked_in").node == "join"


def test_a_model_that_needs_real_values_asks_for_a_sample(tmp_path):
    text = "(float[6, 5] x, int64[3] to) => (float[a,b,c] y) { r = Add(to, k) y = Reshape(x, r) }"
    model = save_graph(tmp_path, text, k=np.array([100, 100, 100]))
    assert "sample" in str(finding(build(tmp_path, model), "model_does_not_run").fix)
    sample = save_sample(tmp_path, x=normal(6, 5), to=np.array([-98, -97, -95]))
    assert built(tmp_path, model, sample=sample).verification.passed


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"tokens": np.ones((2, 3), int)}, "lacks 'ids'"),
        ({"ids": np.ones(3, int)}, "has the shape [3]"),
        ({"ids": np.full((2, 3), 0.5)}, "not int64"),
        ({"ids": np.full((2, 3), 50)}, "table of 50 rows"),
    ],
)
def test_a_sample_that_does_not_fit(tmp_path, arrays, words):
    result = build(tmp_path, encoder(tmp_path), sample=save_sample(tmp_path, **arrays))
    assert words in finding(result, "sample_mismatch").message


def test_a_sample_may_hold_an_empty_cache(tmp_path):
    text = """(float[n, steps, 4] cache, float[n, 1, 4] x) => (float[n, more, 4] y) {
        y = Concat<axis = 1>(cache, x)
    }"""
    sample = save_sample(tmp_path, cache=normal(2, 0, 4), x=normal(2, 1, 4))
    assert built(tmp_path, save_graph(tmp_path, text), sample=sample).verification.passed


@needs_rtx
def test_an_added_profile_that_does_not_build_is_dropped(tmp_path, monkeypatch):
    from enginesmith.backends.tensorrt.compiler import TensorRTCompiler

    compile_for_real = TensorRTCompiler.compile

    def refuse_added(self, model, profiles, *rest, **options):
        if any(profile.added for profile in profiles):
            raise CompileError([Problem("kOPT values for profile 1 violate shape constraints")])
        return compile_for_real(self, model, profiles, *rest, **options)

    monkeypatch.setattr(TensorRTCompiler, "compile", refuse_added)
    (profile,) = built(tmp_path, encoder(tmp_path), "tensorrt").signature.profiles
    assert profile.inputs["ids"].max == (32, 40)


@pytest.mark.parametrize("step", ["y = Div(a, b)", "i = Add(a, b) y = Gather(table, i)"])
def test_a_rare_bad_integer_is_not_blamed_on_a_shape(tmp_path, step):
    text = f"(int32[n, 2] a, int32[n, 2] b) => (int32[n, 2] y) {{ {step} }}"
    result = built(tmp_path, save_graph(tmp_path, text, table=np.arange(170, dtype=np.int32)))
    assert result.signature.batchable
    assert result.signature.profiles[0].inputs["a"].max == (2048, 2)
