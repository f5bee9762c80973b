import zipfile

import numpy as np
import onnx
import pytest

from enginesmith.backends.onnxruntime import OrtEngine
from enginesmith.backends.packing import pack
from enginesmith.builder.job import RefitSource
from enginesmith.builder.steps import run as steps
from enginesmith.verification.cases import read_cases
from enginesmith.verification.engine import verify_engine
from tests.support.builds import (
    BACKENDS,
    CASES,
    Recorder,
    build,
    built,
    finding,
    needs_rtx,
    normal,
    open_engine,
    save_graph,
    save_sample,
)

DENSE = "(float[n, 32] x) => (float[n, 64] y) { m = MatMul(x, w) y = Relu(m) }"


def dense(folder, seed=0):
    return save_graph(folder, DENSE, name=f"dense{seed}.onnx", w=normal(32, 64, seed=seed))


@needs_rtx
def test_phases_of_a_repaired_build(tmp_path):
    reporter = Recorder()
    built(tmp_path, CASES / "ort_fused_conv.onnx", "tensorrt", reporter=reporter, precision="fp16")
    assert set(reporter.phases) == {"check", "repair", "precision", "compile", "verify"}


@needs_rtx
@pytest.mark.parametrize("name", ["int16_input", "reshape_fixed_batch", "topk_over_3840"])
def test_the_stored_reference_verifies_the_graph_as_compiled(tmp_path, name):
    result = built(tmp_path, CASES / f"{name}.onnx", "tensorrt")
    engine = OrtEngine(result.onnx, result.signature)
    assert verify_engine(engine, result.signature, result.reference).passed


@needs_rtx
def test_the_stored_reference_fails_other_weights(tmp_path):
    result = built(tmp_path, dense(tmp_path), "tensorrt")
    other = OrtEngine(dense(tmp_path, seed=1), result.signature)
    verification = verify_engine(other, result.signature, result.reference)
    assert verification.passed is False
    assert "'y'" in verification.reason


@needs_rtx
def test_every_profile_is_verified_at_its_corners(tmp_path):
    result = built(tmp_path, dense(tmp_path), "tensorrt")
    runs = []

    class Watched(OrtEngine):
        def run(self, inputs, profile):
            runs.append((profile, len(inputs["x"])))
            return super().run(inputs, profile)

    verify_engine(Watched(result.onnx, result.signature), result.signature, result.reference)
    assert sorted(runs) == [(0, 1), (0, 8), (0, 2048), (1, 1)]


def test_an_engine_past_the_tolerance_fails_its_build(tmp_path):
    model, sample = dense(tmp_path), save_sample(tmp_path, x=normal(64, 32))
    assert built(tmp_path, model, sample=sample, precision="int8").verification.max_abs_error > 0
    result = build(tmp_path, model, sample=sample, precision="int8", tolerance=1e-6)
    assert finding(result, "verification_failed")
    assert (result.verification.passed, result.engine) == (False, None)


def test_int8_needs_a_sample(tmp_path):
    assert finding(build(tmp_path, dense(tmp_path), precision="int8"), "sample_required")


@pytest.mark.parametrize("backend", BACKENDS)
def test_fp16_names_what_it_keeps_in_fp32(tmp_path, backend):
    result = built(tmp_path, CASES / "fp16_overflow.onnx", backend, precision="fp16")
    assert finding(result, "fp16_overflow").node


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_bf16_graph_has_a_reference(tmp_path, backend):
    weights = normal(32, 64).astype("bfloat16")
    model = save_graph(tmp_path, DENSE.replace("float", "bfloat16"), w=weights)
    result = built(tmp_path, model, backend)
    assert result.signature.inputs[0].datatype == result.signature.outputs[0].datatype == "BF16"
    assert result.signature.batchable
    if backend == "tensorrt":  # With no GPU, its first runner compares it with these cases.
        cases, _ = read_cases(result.reference, result.signature)
        assert len([case for case in cases if case.outputs["y"].any()]) >= 3
    assert result.verification.passed is (True if backend == "onnxruntime" else None)


@needs_rtx
def test_fallback_keeps_tensorrts_cause(tmp_path):
    result = built(tmp_path, CASES / "nonzero.onnx", "tensorrt", fallback=True)
    assert result.target.backend == "onnxruntime"
    assert result.verification.passed
    assert finding(result, "fallback").severity == "warning"
    assert finding(result, "data_dependent_shape").severity == "warning"
    failed = build(tmp_path, CASES / "custom_op.onnx", "tensorrt", fallback=True)
    assert "plugin" in failed.error
    assert "failed too" in failed.error


@needs_rtx
def test_all_causes_are_reported_at_once(tmp_path):
    text = """(float[n, 4] x) => (float[n, 4] y, int64[2, k] z) {
        ["/head/act/Swirl"] a = acme.Swirl(x)
        [again] y = acme.Swirl(a)
        [find] z = NonZero(x)
    }"""
    result = build(tmp_path, save_graph(tmp_path, text), "tensorrt", opt_shapes="x:2x5")
    plugin = finding(result, "missing_plugin")
    assert (plugin.node, plugin.op, plugin.scope) == ("/head/act/Swirl", "Swirl", "head.act")
    assert "'again'" in plugin.message
    assert finding(result, "data_dependent_shape").node == "find"
    assert finding(result, "profile_mismatch").input == "x"


@pytest.mark.parametrize("backend", BACKENDS)
def test_sequence_inputs_are_refused(tmp_path, backend):
    model = save_graph(tmp_path, "(seq(float[2]) x) => (int64 y) { y = SequenceLength(x) }")
    assert finding(build(tmp_path, model, backend), "unsupported_io_type").input == "x"


def with_external_weights(folder):
    model = onnx.load(dense(folder))
    (folder / "upload" / "parts").mkdir(parents=True)
    path = folder / "upload" / "model"
    onnx.save(model, path, "protobuf", save_as_external_data=True, location="parts/w.bin")
    return path


@pytest.mark.parametrize("backend", BACKENDS)
def test_external_weights_come_back_in_one_file(tmp_path, backend):
    result = built(tmp_path, with_external_weights(tmp_path), backend)
    weights = onnx.load_from_string(result.onnx.read_bytes()).graph.initializer[0]
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(weights), normal(32, 64))


def test_weights_too_large_for_one_file_come_back_as_a_zip(tmp_path, monkeypatch):
    monkeypatch.setattr(steps, "pack", lambda *paths: pack(*paths, plain_limit=100))
    result = built(tmp_path, with_external_weights(tmp_path))
    assert zipfile.ZipFile(result.onnx).namelist() == ["model.onnx", "parts/w.bin"]


@pytest.mark.parametrize("options", [{}, {"precision": "fp16"}, {"dynamic_batch": True}])
def test_refit_repeats_the_recipe_on_new_weights(tmp_path, options):
    text = DENSE.replace("[n,", "[1,")
    old, new = (save_graph(tmp_path, text, name=f"{n}", w=normal(32, 64, seed=n)) for n in (0, 1))
    first = built(tmp_path, old, refit=True, **options)
    source, reporter = RefitSource(first.engine, first.signature, first.recipe), Recorder()
    second = built(tmp_path, new, source=source, reporter=reporter, refit=True, **options)
    assert "compile" not in reporter.phases
    assert second.signature == first.signature
    assert second.verification.passed
    x = normal(1, 32, seed=5)
    expected = np.maximum(x @ normal(32, 64, seed=1), 0)
    answer = open_engine(second, tmp_path).run({"x": x}, 0)["y"]
    np.testing.assert_allclose(answer, expected, atol=0.05)


def test_refit_tests_the_rows_again(tmp_path):
    text = """(float[n, 4] x) => (float[n, 4] y) <int64[1] rows = {0}, float zero = {0}> {
        m = ReduceMean(x, rows)
        on = Greater(gate, zero)
        s = Where(on, m, zero)
        y = Add(x, s)
    }"""
    old, new = (save_graph(tmp_path, text, name=f"{n}", gate=np.float32([n])) for n in (0, 1))
    first = built(tmp_path, old, refit=True)
    source = RefitSource(first.engine, first.signature, first.recipe)
    assert first.signature.batchable
    assert not built(tmp_path, new, source=source, refit=True).signature.batchable


@needs_rtx
def test_tensorrt_refit_needs_a_gpu(tmp_path):
    assert finding(build(tmp_path, dense(tmp_path), "tensorrt", refit=True), "refit_needs_gpu")


@needs_rtx
def test_the_parsers_complaints_do_not_fill_the_log(tmp_path):
    steps = " ".join(f"x{index + 1} = acme.Unknown(x{index})" for index in range(200))
    model, reporter = (
        save_graph(tmp_path, f"(float[2] x0) => (float[2] x200) {{ {steps} }}"),
        Recorder(),
    )
    assert build(tmp_path, model, "tensorrt", reporter=reporter).error
    assert 0 < sum("While parsing node" in line for line in reporter.lines) <= 5
