"""Each repair that docs/repairs.md lists is made by a whole build: of a case, or of one below."""

import re
from pathlib import Path

import numpy as np
import pytest

from enginesmith.doctor.repairs.catalog import BY_CODE
from tests.doctor.repairs.graphs import write
from tests.support import cases
from tests.support.builds import built, needs_rtx

EXAMPLES = {
    "axes_merged": """(float[n,256] x) => (float[n,256] y)
        <int64[9] split = {-1, 2, 2, 2, 2, 2, 2, 2, 2}, int64[2] join = {-1, 256}> {
        r = Reshape(x, split)
        t = Transpose<perm = [0, 8, 7, 6, 5, 4, 3, 2, 1]>(r) y = Reshape(t, join) }""",
    "operands_promoted": """(float16[n,1,4,4] x, float[n,2,2,2] grid) => (float16[n,1,2,2] y) {
        y = GridSample(x, grid) }""",
    "depthwise_unrolled": """(float[n,2,1,8] x) => (float[n,7,1,2] y)
        <float[2,1,1,2] w = {1, 2, 3, 4}> {
        c = Conv<group = 2>(x, w) y = Transpose<perm = [0, 3, 2, 1]>(c) }""",
    "functions_inlined": """(float[n,4] x) => (float[n,4] y) { y = local.Block(x) }
        <domain: "local", opset_import: ["": 18, "com.microsoft": 1]>
        Block (a) => (b) { b = com.microsoft.QuickGelu(a) }""",
    "operators_expanded": """(float[n,4] x, int64[n] t) => (float[n] y) {
        y = SoftmaxCrossEntropyLoss<reduction = "none">(x, t) }""",
    "quantization_recentred": """(float[n,4] x) => (float[n,4] y)
        <float s = {0.02}, uint8 z = {128}> {
        q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z) }""",
}
OWN_TESTS = {"axis_moved_last", "batch_freed", "convolutions_dequantized", "squeeze_axes_named"}
OWN_TESTS |= {"products_split", "recurrence_parted"}
CONV = "(float[1,3,8,8] x) => (float[1,32,6,6] y) { y = Conv(x, w) }"


def repairs_of(path, **options):
    result = built(path.parent, path, "tensorrt", **options)
    return [finding.code for finding in result.findings if finding.repaired]


def test_the_docs_the_catalog_and_the_tests_list_the_same_repairs():
    page = (Path(__file__).parents[3] / "docs" / "repairs.md").read_text()
    documented = set(re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE))
    assert documented == set(BY_CODE)
    assert documented == OWN_TESTS.union(EXAMPLES, *cases.REPAIRS.values())
    assert set(cases.REPAIRS) <= set(cases.ALL)


@needs_rtx
@pytest.mark.parametrize("code", EXAMPLES)
def test_a_build_makes_the_repair(tmp_path, code):
    assert repairs_of(write(tmp_path, EXAMPLES[code]))[0] == code


@needs_rtx
def test_batch_freed(tmp_path):
    assert repairs_of(write(tmp_path, CONV, w=(32, 3, 3, 3)), dynamic_batch=True) == ["batch_freed"]


@needs_rtx
def test_convolutions_dequantized_only_where_tensorrt_has_none_in_int8(tmp_path):
    from enginesmith.backends.tensorrt.edition import HAS_INT8_CONVOLUTIONS

    text = """(float[1,4,8,8] x) => (float[1,8,6,6] y) <float s = {0.02}, int8 z = {0}> {
        q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z)
        v = DequantizeLinear(w, s, z) y = Conv(d, v) }"""
    weights = np.random.default_rng(0).integers(-60, 60, (8, 4, 3, 3), np.int8)
    expected = [] if HAS_INT8_CONVOLUTIONS else ["convolutions_dequantized"]
    assert repairs_of(write(tmp_path, text, w=weights)) == expected
