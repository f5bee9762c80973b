"""A cut computes what its nodes do inside the whole graph."""

from contextlib import closing

import numpy as np
import pytest

from enginesmith.backends.interface import Problem
from enginesmith.core.findings import Finding
from enginesmith.core.profiles import Profile, Range
from enginesmith.core.targets import Target
from enginesmith.doctor.diagnosis.blame import with_culprit
from enginesmith.doctor.graph.outline import Outline
from enginesmith.doctor.proofs.reference import Reference
from enginesmith.doctor.reduction.cuts import Cutter
from enginesmith.doctor.reduction.parts import Parts
from tests.support.builds import normal, save_graph

GRAPH = """(float[n, 4] x) => (float[m] y) <int64[1] zero = {0}, int64[1] rest = {-1}> {
    [double] a = Concat <axis = 0> (x, x)
    [shape] s = Shape(a)  [rows] r = Gather(s, zero)  [target] t = Concat <axis = 0> (r, rest)
    [turn] v = Transpose(w)  [project] b = MatMul(a, v)
    [reshape] c = Reshape(b, t)
    [list] l = SplitToSequence <axis = 1> (c)  [pick] d = ConcatFromSequence <axis = 0> (l)
    [top] e = ReduceMax <keepdims = 0> (d)  [sign] f = Cast <to = 9> (e)
    [choose] g = If(f) <
        then_branch = yes () => (float[m, 1] p) { p = Neg(d) },
        else_branch = no () => (float[m, 1] q) { q = Abs(d) }>
    [flat] y = Reshape(g, rest)
}"""
PROFILE = Profile("default", {"x": Range((1, 4), (2, 4), (8, 4))})


@pytest.fixture(scope="module")
def reference():
    with closing(Reference()) as running:
        yield running


@pytest.fixture
def path(tmp_path):
    return save_graph(tmp_path, GRAPH, name="whole.onnx", w=normal(2, 4))


def cut_of(path, reference, names, inputs=None):
    parts = Parts(path)
    numbers = [number for number, node in enumerate(parts.steps) if node.name in names]
    cutter = Cutter(parts, [PROFILE], inputs, reference, path.parent, lambda: 60)
    return cutter.cut(parts.of_steps(numbers))


def test_weights_and_shapes_come_along_and_inner_inputs_get_their_ranges(path, reference):
    cut = cut_of(path, reference, ["project", "reshape"])
    names = [node.name for node in cut.part.nodes]
    assert names == ["shape", "rows", "target", "turn", "project", "reshape"]
    assert [profile.inputs for profile in cut.profiles] == [{"a": Range((2, 4), (4, 4), (16, 4))}]


def test_a_branch_gets_what_it_reads_from_outside(path, reference):
    inputs = {"x": normal(3, 4)}
    cut = cut_of(path, reference, ["choose", "flat"], inputs)
    assert set(cut.inputs) == {"f", "d"}
    whole, part = reference.run(path, inputs), reference.run(cut.model, cut.inputs)
    np.testing.assert_array_equal(part["y"], whole["y"])


def test_a_cut_never_ends_in_a_sequence(path, reference):
    cut = cut_of(path, reference, ["double", "project", "reshape", "list"])
    assert cut.part.nodes[-1].name == "reshape"
    assert "c" in reference.run(cut.model, cut.inputs)


def blamed(path, suspects):
    finding = Finding("error", "build_failed", "It failed.", "Mend it.")
    target = Target("tensorrt", "11.1")
    return with_culprit(finding, [Problem("odd")], suspects, suspects, Outline(path), target)


def test_the_nodes_of_a_rewrite_are_blamed_on_the_uploads(path):
    assert blamed(path, ["project/Mul_2"]).node == "project"
    assert blamed(path, ["y/fp16/Cast"]).node == "flat"


def test_a_search_that_was_cut_short_blames_a_range(path):
    found = blamed(path, ["project", "reshape", "list"])
    assert found.node is None
    assert "from 'project' (MatMul) to 'list' (SplitToSequence)" in found.message
