import dataclasses

import numpy as np
import onnx
import pytest

from enginesmith.backends.interface import CompileError, Problem
from enginesmith.doctor.graph import graph_files
from enginesmith.doctor.repairs import catalog, free_batch, repair_model, replay, search
from enginesmith.doctor.repairs.repair import Place
from tests.doctor.repairs import graphs
from tests.doctor.repairs.graphs import build, difference, random_inputs, repair, run, write

MANY_CAUSES = """(int16[n,2,4,4] x) => (float[n,1] y) <int64 one = {1}, int64[1] flat = {-1}> {
    f = Cast<to = 1>(x) t = Tanh(f) c = com.microsoft.FusedConv<activation = "Relu">(t, w, b)
    d = com.microsoft.FusedConv<activation = "Relu">(c, v, a)
    q = SplitToSequence<axis = 1>(d) p = SequenceAt(q, one) g = Flatten(p)
    axes = Reshape(one, flat) y = ReduceMean(g, axes) }"""
WEIGHTS = {"w": (2, 2, 1, 1), "v": (2, 2, 1, 1), "b": (2,), "a": (2,)}


def test_several_causes_in_one_model(tmp_path):
    path = write(tmp_path, MANY_CAUSES, **WEIGHTS)
    assert {"types_widened", "fused_ops_split", "sequences_removed"} <= set(
        graphs.repaired_by(path)
    )


def test_a_replay_gives_the_same_names_whatever_the_weights(tmp_path):
    first = repair(write(tmp_path, MANY_CAUSES, **WEIGHTS))
    equal = {name: np.ones(shape, np.float32) for name, shape in WEIGHTS.items()}
    retrained = write(tmp_path, MANY_CAUSES, name="retrained.onnx", **equal)
    again = replay(retrained, first.steps, tmp_path / "refit")
    assert graphs.inner_names(again) == graphs.inner_names(first.model)
    inputs = random_inputs(retrained)
    assert difference(run(again, inputs), run(retrained, inputs)) is None


def test_a_freed_batch_is_replayed(tmp_path):
    text = """(float[1,2,2] x) => (float[1,3] y) <int64[2] t = {1, 4}> {
        f = Reshape(x, t) y = MatMul(f, w) }"""
    first = free_batch(write(tmp_path, text, w=(4, 3)), tmp_path)
    again = replay(write(tmp_path, text, name="new.onnx", seed=1, w=(4, 3)), first.steps, tmp_path)
    assert graphs.inner_names(again) == graphs.inner_names(first.model)


GELU = "(float[n,4] x) => (float[n,4] y) { [act] y = com.microsoft.QuickGelu(x) }"


def test_an_unproven_rewrite_does_not_count(tmp_path):
    path = write(tmp_path, GELU)
    failure = build(path)
    result = repair_model(path, failure, build, lambda *_: "y is off by 3", tmp_path / "work")
    assert (result.model, result.steps, result.failure) == (path, [], failure)
    [finding] = result.findings
    assert (finding.code, finding.node, finding.repaired) == ("repair_unproven", "act", False)
    assert "y is off by 3" in finding.message
    assert not list((tmp_path / "work").glob("*.onnx"))


def proved_graphs(path):
    proved = []
    repair_model(path, build(path), build, lambda graph, _: proved.append(graph), path.parent)
    return proved


def test_several_rewrites_share_one_proof(tmp_path):
    assert len(proved_graphs(write(tmp_path, MANY_CAUSES, **WEIGHTS))) == 1


def test_nothing_is_proved_beside_a_node_that_no_repair_mends(tmp_path):
    text = "(float[2,2] x) => (float y) { g = com.microsoft.QuickGelu(x) y = Det(g) }"
    assert proved_graphs(write(tmp_path, text)) == []


def test_a_repair_that_raises_is_passed_over(tmp_path, monkeypatch):
    broken = dataclasses.replace(catalog.REPAIRS[0], rewrite=lambda *_: 1 / 0)
    monkeypatch.setattr(search, "REPAIRS", (broken, *catalog.REPAIRS))
    assert graphs.repaired_by(write(tmp_path, GELU)) == ["fused_ops_split"]


def test_attempts_are_bounded(tmp_path, monkeypatch):
    restless = dataclasses.replace(catalog.REPAIRS[0], rewrite=lambda *_: [Place("act", "Gelu")])
    monkeypatch.setattr(search, "REPAIRS", (restless,))
    tried = []

    def attempt(path):
        tried.append(path)
        return CompileError([Problem("x" * len(tried))])

    path = write(tmp_path, GELU)
    result = repair_model(path, build(path), attempt, lambda *_: None, tmp_path)
    assert result.failure is not None
    assert len(tried) == search.MAX_ATTEMPTS


def test_what_remains_is_reported_after_a_partial_repair(tmp_path):
    text = "(int16[2,2] x) => (float y) { f = Cast<to = 1>(x) [det] y = Det(f) }"
    result = repair(write(tmp_path, text))
    assert [finding.code for finding in result.findings] == ["types_widened"]
    assert [problem.node for problem in result.failure.problems] == ["det"]


def test_a_refusal_names_the_uploads_own_node(tmp_path):
    text = "(float[2,2] x, int64[1] axes) => (float[] y) { [norm] y = ReduceL2(x, axes) }"
    result = repair(write(tmp_path, text))
    assert ([problem.node for problem in result.failure.problems], result.steps) == (["norm"], [])


@pytest.mark.parametrize("inline_limit", [0, graph_files.INLINE_LIMIT])
def test_a_saved_graph_needs_nothing_of_the_upload(tmp_path, inline_limit):
    text = "(float[n,32] x) => (float[n,32] y) { m = MatMul(x, w) y = Add(m, k) }"
    model = onnx.load(write(tmp_path, text, w=(32, 32)))
    stored = onnx.numpy_helper.from_array(np.arange(32, dtype=np.float32))
    model.graph.node.append(onnx.helper.make_node("Constant", [], ["k"], value=stored))
    upload = tmp_path / "upload" / "blob"
    upload.parent.mkdir()
    external = {"location": "weights", "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, upload, format="protobuf", save_as_external_data=True, **external)
    before = {file: file.read_bytes() for file in upload.parent.iterdir()}
    inputs = random_inputs(tmp_path / "model.onnx")
    expected = graphs.session(upload).run(None, inputs)

    saved = graph_files.save(graph_files.load(upload), tmp_path / "work/a.onnx", inline_limit)

    assert {file: file.read_bytes() for file in before} == before
    for file in before:
        file.unlink()
    assert len(list(saved.parent.iterdir())) == (1 if inline_limit else 2)
    assert difference(run(saved, inputs), expected) is None
    assert build(saved) is None
