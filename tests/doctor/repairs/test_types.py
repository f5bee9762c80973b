import numpy as np
import pytest

from enginesmith.doctor.repairs import repair_model
from tests.doctor.repairs.graphs import build, declared_inputs, repair, repaired_by, run, write

GRAPHS = {
    "image_moved_before_its_cast": """(uint8[n,4,4,3] x) => (float[n,3,2,4] y)
        <int64[1] a = {0}, int64[1] b = {2}> {
        t = Transpose<perm = [0, 3, 1, 2]>(x) s = Slice(t, a, b, b) y = Cast<to = 1>(s) }""",
    "sums_wrap": """(uint8[n,8] x, uint8[n,8] z) => (uint8[n,8] y) {
        a = Add(x, z) m = Mul(a, x) y = Sub(m, z) }""",
    "signed_sums_wrap": "(int16[n,8] x) => (int16[n,8] y) { m = Mul(x, x) y = Add(m, x) }",
    "cast_wraps": "(int16[n,8] x) => (float[n,8] y) { u = Cast<to = 2>(x) y = Cast<to = 1>(u) }",
    "pooled_bytes": """(uint8[n,1,4,4] x) => (uint8[n,1,2,2] y) {
        y = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x) }""",
    "byte_mask_inside": """(float[n,4] x) => (float[n,4] y) <float zero = {0}> {
        g = Greater(x, zero) u = Cast<to = 2>(g) k = Constant<value = uint8[4] {1, 2, 3, 200}>()
        m = Mul(u, k) y = Cast<to = 1>(m) }""",
    "output_is_also_read": """(uint8[2,4] x) => (uint8[4,2] y, float[4,2] z) {
        y = Transpose(x) z = Cast<to = 1>(y) }""",
    "uint16_depth": "(uint16[n,4] x) => (float[n,4] y) { y = Cast<to = 1>(x) }",
    "uint32_indices": """(uint32[n,4] x) => (float[n,4] y) <float[4] table = {1, 2, 3, 4}> {
        i = Cast<to = 7>(x) y = Gather(table, i) }""",
    "uint64_output": "(int64[n,4] x) => (uint64[n,4] y) { y = Cast<to = 13>(x) }",
    "int16_table_beside_float64": """(int64[n] x, double[n] d) => (double[n] y)
        <int16[4] table = {-300, 2, 3, 400}, double half = {0.5}> {
        g = Gather(table, x) f = Cast<to = 11>(g) m = Mul(d, half) y = Add(f, m) }""",
    "in_a_branch": """(uint8[2,2] x, bool c) => (float[2,2] y) {
        u = If(c) <then_branch = t () => (uint8[2,2] p) { p = Transpose(x) },
                   else_branch = e () => (uint8[2,2] q) { q = Add(x, x) }>
        y = Cast<to = 1>(u) }""",
}


@pytest.mark.parametrize("name", GRAPHS)
def test_narrow_types(tmp_path, name):
    assert repaired_by(write(tmp_path, GRAPHS[name])) == ["types_widened"]


def test_an_image_still_travels_as_bytes(tmp_path):
    result = repair(write(tmp_path, GRAPHS["image_moved_before_its_cast"]))
    assert declared_inputs(result.model)["x"][0] == np.uint8


EDGES = [1, 2, 3, 1000, 2**32 + 1, 2**63 - 1, 2**63, 2**63 + 1, 2**64 - 2**41, 2**64 - 1]
UNSIGNED = {
    "Div": ("uint64", "y = Div(a, b)", np.floor_divide),
    "Mod": ("uint64", "y = Mod(a, b)", np.mod),
    "Max": ("uint64", "y = Max(a, b)", np.maximum),
    "Clip": ("uint64", "y = Clip(a, , top)", lambda a, _: np.minimum(a, np.uint64(2**63 + 1))),
    "Abs": ("uint64", "y = Abs(a)", lambda a, _: a),
    "Sign": ("uint64", "y = Sign(a)", lambda a, _: np.sign(a)),
    "Less": ("bool", "y = Less(a, b)", np.less),
    "to_float": ("float", "y = Cast<to = 1>(a)", lambda a, _: a.astype(np.float32)),
    "from_float": (
        "uint64",
        "m = Min(a, top) f = Cast<to = 1>(m) y = Cast<to = 13>(f)",
        lambda a, _: np.minimum(a, np.uint64(2**63 + 1)).astype(np.float32).astype(np.uint64),
    ),
}


@pytest.mark.parametrize("name", UNSIGNED)
def test_uint64_is_right_over_its_whole_range(tmp_path, name):
    kind, body, expected = UNSIGNED[name]
    text = f"(uint64[n] a, uint64[n] b) => ({kind}[n] y) {{ {body} }}"
    path = write(tmp_path, text, top=np.uint64(2**63 + 1))
    result = repair_model(path, build(path), build, lambda *_: None, tmp_path / "work")
    assert result.failure is None

    drawn = np.random.default_rng(0).integers(1, 2**64, 20, np.uint64)
    values = np.concatenate([np.array(EDGES, np.uint64), drawn])
    a, b = (grid.ravel() for grid in np.meshgrid(values, values))
    (got,), wanted = run(result.model, {"a": a, "b": b}), expected(a, b)
    if kind == "float":
        np.testing.assert_allclose(got, wanted, rtol=2e-7)
    else:
        assert got.astype(wanted.dtype).tolist() == wanted.tolist()
