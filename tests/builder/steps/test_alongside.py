"""Proofs run beside the compile, and a build repeats no work that it has no need of."""

import pytest

from enginesmith.backends.onnxruntime import OrtCompiler
from enginesmith.builder.steps.compile import alongside
from tests.support.builds import Recorder, build, built, finding, normal, save_graph
from tests.support.service import eventually

INDEPENDENT = "Rows are independent, so requests can share a batch"


@pytest.fixture
def reporter(monkeypatch):
    """Its build's compile does not end until the rows have been judged."""
    reporter, compile = Recorder(), OrtCompiler.compile

    def slowly(*arguments, **options):
        eventually(lambda: any(INDEPENDENT in s or "not_batchable" in s for s in reporter.lines))
        return compile(*arguments, **options)

    monkeypatch.setattr(alongside, "DELAY_SECONDS", 0)
    monkeypatch.setattr(OrtCompiler, "compile", slowly)
    return reporter


def test_batching_and_padding_are_proved_once_beside_the_compile(tmp_path, reporter):
    path = save_graph(tmp_path, "(float[n, s] x) => (float[n, s] y) { y = Relu(x) }")
    result = built(tmp_path, path, reporter=reporter, pad="x:0")
    assert result.signature.batchable
    assert result.signature.padding.fills == {"x": 0}
    assert finding(result, "padding_proved")
    assert reporter.lines.count(INDEPENDENT) == 1


def test_what_fails_beside_the_compile_still_counts(tmp_path, reporter):
    mixing = "(float[n, 4] x) => (float[n, 4] y) { y = Softmax<axis = 0>(x) }"
    result = built(tmp_path, save_graph(tmp_path, mixing), reporter=reporter)
    assert not result.signature.batchable
    assert finding(result, "not_batchable")

    unmasked = "(float[n, s] x) => (float[n, s] y) { y = Softmax(x) }"
    refused = build(tmp_path, save_graph(tmp_path, unmasked), reporter=reporter, pad="x:0")
    assert refused.findings[0].code.startswith("padding_")
    assert refused.error


@pytest.mark.parametrize(("shift", "is_measured"), [(0.5, False), (300.7, True)])
def test_rounding_is_measured_only_for_an_engine_that_needs_it(tmp_path, shift, is_measured):
    text = f"""(float[n, 16] x) => (float[n, 16] y) <float far = {{{shift}}}> {{
        a = MatMul(x, w)  b = Add(a, far)  c = Sin(b)  y = MatMul(c, w)
    }}"""
    path, reporter = save_graph(tmp_path, text, w=normal(16, 16) / 4), Recorder()
    result = built(tmp_path, path, reporter=reporter, precision="fp16", dims="n=1:2:4")
    assert result.verification.passed
    assert any("rounding alone" in line for line in reporter.lines) == is_measured
