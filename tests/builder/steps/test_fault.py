"""A failure with no node ends in a finding that has one, and in a model that shows it."""

import json

import onnx

from enginesmith.builder.job import RefitSource
from tests.support import faults
from tests.support.builds import build, built, finding, normal, open_engine, save_graph
from tests.support.faults import Reproducer
from tests.support.models import scale
from tests.support.operations import NO_GPU, require_rtx, stored_blobs
from tests.support.reference import Reference, relative_error
from tests.support.service import Service, eventually, refusal


def reproducer_of(service, build):
    response = service.http.get(f"/builds/{build['id']}/reproducer")
    assert response.headers["content-type"] == "application/zip"
    assert len(response.content) == build["reproducer"]["bytes"]
    return Reproducer(response.content)


def test_an_error_with_no_node(service, tmp_path):
    require_rtx()
    response = service.upload(faults.unexplained(tmp_path), backend="tensorrt", dims="rows=1:2:4")
    assert "'fault' (Hardmax)" in refusal(response, 422, "build_failed")
    failed = response.json()["build"]
    assert failed["findings"][0]["node"] == "fault"
    small = reproducer_of(service, failed)
    assert (small.nodes, list(small.arrays("inputs"))) == (["fault"], ["c"])

    onnx.save(small.model, path := tmp_path / "small.onnx")
    again = build(tmp_path, path, "tensorrt", profiles=json.dumps(small.profiles))
    assert again.findings[0].detail == failed["findings"][0]["detail"]

    assert failed["reproducer"]["sha256"] in stored_blobs(service)
    service.http.delete(f"/models/{failed['model']}")
    eventually(lambda: failed["reproducer"]["sha256"] not in stored_blobs(service))


def test_a_node_that_a_rule_names_is_not_searched_for(service, tmp_path):
    require_rtx()
    model = save_graph(tmp_path, "(float[2, 3, 3] x) => (float[2] y) { [fault] y = Det(x) }")
    failed = service.upload(model, backend="tensorrt").json()["build"]
    assert (failed["findings"][0]["node"], failed["reproducer"]) == ("fault", None)


def test_an_abort(service, tmp_path):
    require_rtx()
    failed = service.upload(faults.aborting(tmp_path), backend="tensorrt").json()["build"]
    (found,) = failed["findings"]
    assert (found["code"], found["node"]) == ("build_crashed", "fault")
    assert reproducer_of(service, failed).nodes == ["fault"]


def test_a_compile_that_hangs_is_stopped_and_falls_back(tmp_path):
    require_rtx()
    with Service(tmp_path, environment=NO_GPU, compile_stall_seconds=1.5) as service:
        served = service.deploy(faults.hanging(tmp_path), backend="tensorrt", fallback=True)
        found = served["findings"][1]
        assert served["backend"] == "onnxruntime"
        assert (found["severity"], found["code"]) == ("warning", "build_stalled")
        assert (found["node"], "7 units" in found["fix"]) == ("fault", True)
        assert reproducer_of(service, served).nodes == ["fault"]


def test_a_build_that_worked_has_no_reproducer(service):
    served = service.deploy(scale())
    assert served["reproducer"] is None
    refusal(service.http.get(f"/builds/{served['id']}/reproducer"), 404, "no_reproducer")


def test_answers_that_differ(service, tmp_path):
    """ONNX Runtime's engine turns 1 / b * x into x / b, which rounds differently."""
    text = """(float[n, 8] x, float[n, 8] z) => (float[n, 8] y) <float one = {1}> {
        [first] a = Abs(z)  [second] b = Neg(a)  [inverse] c = Div(one, b)
        [product] d = Mul(c, x)  [last] y = Neg(d)
    }"""
    failed = service.upload(save_graph(tmp_path, text), tolerance=1e-12).json()["build"]
    found = failed["findings"][0]
    assert (found["code"], found["node"]) == ("verification_failed", "product")
    small = reproducer_of(service, failed)
    assert small.nodes == ["inverse", "product"]
    assert (
        relative_error(Reference(small.model)(small.arrays("inputs")), small.arrays("expected"))
        < 1e-6
    )


def test_the_nodes_that_fp16_harms_stay_in_fp32_and_a_refit_keeps_them(tmp_path):
    path = faults.cancelling(tmp_path)
    result = built(tmp_path, path, precision="fp16")
    assert finding(result, "precision_raised").node == "fault"
    assert set(result.recipe["kept_in_fp32"]) <= {"fault", "back"}
    feed = {"x": normal(3, 16)}
    assert relative_error(open_engine(result, tmp_path).run(feed, 0), Reference(path)(feed)) < 0.01

    source = RefitSource(result.engine, result.signature, result.recipe)
    assert built(tmp_path, path, source=source, precision="fp16").verification.passed


def test_an_error_that_passes_as_rounding_is_said_and_its_fix_mends_it(tmp_path):
    text = """(float[n, 16] x) => (float[n, 16] y) <float far = {300.7}> {
        a = MatMul(x, w)  [phase] b = Add(a, far)  c = Sin(b)  y = MatMul(c, w)
    }"""
    path = save_graph(tmp_path, text, w=normal(16, 16) / 4)
    loose = built(tmp_path, path, precision="fp16", dims="n=1:2:4")
    assert finding(loose, "rounding_amplified").fix.rebuild_options() == {"tolerance": "0.03"}
    held = built(tmp_path, path, precision="fp16", dims="n=1:2:4", tolerance=0.03)
    assert [one.code for one in held.findings if one.severity != "info"] == ["precision_raised"]
    feed = {"x": normal(3, 16)}
    assert relative_error(open_engine(held, tmp_path).run(feed, 0), Reference(path)(feed)) < 0.03


def test_a_model_that_fp16_harms_everywhere_is_refused_at_its_first_node(service, tmp_path):
    text = """(float[n, 4] x) => (float[n, 4] y) <float up = {3000.9}, float down = {3000.4}> {
        [up] a = Add(x, up)  [back] y = Sub(a, down)
    }"""
    failed = service.upload(save_graph(tmp_path, text), precision="fp16").json()["build"]
    found = failed["findings"][0]
    assert (found["code"], found["node"]) == ("verification_failed", "back")
    assert b"--precision fp16" in reproducer_of(service, failed).files["README.txt"]
