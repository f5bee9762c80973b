"""Operators that TensorRT lacks, in whole or in part."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from enginesmith.doctor.precision import to_fp16
from tests.doctor.repairs.graphs import difference, random_inputs, repair, repaired_by, run, write

# Inside, empty, reversed, across each edge and far outside.
BOXES = np.float32(
    [[1, 1, 8, 9], [3, 3, 3, 3], [9, 7, 2, 1], [-4, -3, 5, 6], [6, 2, 19, 17], [30, 30, 40, 40]]
)


@pytest.mark.parametrize(
    ("opset", "options"),
    [
        (10, ""),
        (11, ', mode = "max"'),
        (16, ""),
        (18, ', coordinate_transformation_mode = "output_half_pixel"'),
    ],
)
def test_roi_align(tmp_path, opset, options):
    text = f"""(float[2,3,s,9] x, float[6,4] shift) => (float[6,3,2,3] y) {{ b = Add(boxes, shift)
        y = RoiAlign<output_height = 2, output_width = 3, sampling_ratio = 2,
                     spatial_scale = 0.7{options}>(x, b, pictures) }}"""
    path = write(tmp_path, text, opset, boxes=BOXES, pictures=np.array([0, 1, 1, 0, 1, 0]))
    assert repaired_by(path) == ["operators_replaced"]


def test_a_roi_aligns_coordinates_stay_in_fp32(tmp_path):
    text = """(float[1,1,2,1500] x, float[1,4] boxes) => (float[1,1,1,8] y) <int64[1] at = {0}> {
        y = RoiAlign<output_width = 8, sampling_ratio = 1>(x, boxes, at) }"""
    path = write(tmp_path, text)
    half = to_fp16(repair(path).model, [random_inputs(path)], tmp_path).model
    far = random_inputs(path) | {"boxes": np.float32([[1400.3, 0, 1410.7, 1]])}
    assert difference(ReferenceEvaluator(str(half)).run(None, far), run(path, far), 1e-2) is None


@pytest.mark.parametrize(
    ("shape", "image", "block", "options"),
    [
        ("n,12,16", [8, 8], [2, 2], "<strides = [2, 2]>"),
        ("n,12,14", [5, 7], [3, 2], "<strides = [2, 1], dilations = [2, 2], pads = [1, 0, 2, 2]>"),
        ("n,4,3", [9], [2], "<strides = [3]>"),
        ("n,8,27", [4, 4, 4], [2, 2, 2], ""),
    ],
)
def test_col2im(tmp_path, shape, image, block, options):
    result = ",".join(map(str, image))
    text = (
        f"(float[{shape}] x) => (float[n,c,{result}] y) {{ y = Col2Im{options}(x, image, block) }}"
    )
    assert repaired_by(write(tmp_path, text, image=image, block=block)) == ["operators_replaced"]


@pytest.mark.parametrize(
    ("opset", "shape", "call"),
    [
        (17, "n,7,3,1", "DFT(x)"),
        (17, "n,3,8,1", "DFT<axis = 2, onesided = 1>(x)"),
        (17, "n,8,3,2", "DFT<inverse = 1>(x, six)"),
        (20, "n,3,5,2", "DFT(x)"),
        (20, "n,s,3,1", "DFT<onesided = 1>(x, six, one)"),
    ],
)
def test_dft(tmp_path, opset, shape, call):
    text = f"(float[{shape}] x) => (float[n,a,b,2] y) {{ y = {call} }}"
    assert repaired_by(write(tmp_path, text, opset, six=6, one=1)) == ["operators_replaced"]


@pytest.mark.parametrize(
    ("opset", "shape", "options"),
    [
        (9, "2,3,6,5", "kernel_shape = [2, 2], strides = [2, 2]"),
        (12, "n,3,s,5", "kernel_shape = [3, 2], strides = [2, 1], pads = [1, 0, 1, 1]"),
        (18, "n,2,s,7", "kernel_shape = [3, 2], strides = [2, 2], ceil_mode = 1"),
        (18, "n,2,s,7", 'kernel_shape = [3, 2], strides = [2, 1], auto_pad = "SAME_UPPER"'),
        (18, "n,2,6,7", 'kernel_shape = [3, 2], strides = [2, 1], auto_pad = "SAME_LOWER"'),
        (18, "n,2,s", "kernel_shape = [3]"),
        (18, "n,2,4,4,4", "kernel_shape = [2, 2, 2], strides = [2, 2, 2]"),
    ],
)
def test_max_pool_indices_with_ties(tmp_path, opset, shape, options):
    free = ",".join("abcde"[: shape.count(",") + 1])
    text = f"""(float[{shape}] x) => (float[{free}] y, int64[{free}] at) {{
        r = Floor(x) p, i = MaxPool<{options}>(r) y = Neg(p) at = Identity(i) }}"""
    assert repaired_by(write(tmp_path, text, opset)) == ["operators_replaced"]


@pytest.mark.parametrize(
    ("opset", "shape", "inputs"),
    [(9, "2,2,6,4", "p, i"), (18, "n,2,6,4", "p, i"), (18, "n,2,7,5", "p, i, s")],
)
def test_max_unpool(tmp_path, opset, shape, inputs):
    window = "<kernel_shape = [2, 2], strides = [2, 2]>"
    text = f"""(float[{shape}] x) => (float[{shape}] y) {{ s = Shape(x)
        m, i = MaxPool{window}(x) p = Neg(m) y = MaxUnpool{window}({inputs}) }}"""
    assert repaired_by(write(tmp_path, text, opset)) == ["operators_replaced"]


@pytest.mark.parametrize(
    ("reduction", "dtype", "axis"),
    [("add", "float", 1), ("add", "int64", 0), ("mul", "float", -1), ("max", "int32", 1)],
)
def test_scatter_elements_with_repeated_and_negative_indices(tmp_path, reduction, dtype, axis):
    text = f"""({dtype}[4,s,5] x, int32[3,4,2] i, {dtype}[3,4,2] u) => ({dtype}[4,s,5] y)
        <int32 two = {{2}}> {{ at = Sub(i, two)
        y = ScatterElements<reduction = "{reduction}", axis = {axis}>(x, at, u) }}"""
    assert repaired_by(write(tmp_path, text)) == ["scatter_split"]


@pytest.mark.parametrize(("indices", "updates"), [("7,1", "7,5,n"), ("2,3,2", "2,3,n")])
def test_scatter_nd_at_computed_indices(tmp_path, indices, updates):
    text = f"""(float[4,5,n] x, int64[{indices}] i, float[{updates}] u) => (float[4,5,n] y)
        <int64 two = {{2}}> {{ at = Sub(i, two) y = ScatterND<reduction = "add">(x, at, u) }}"""
    assert repaired_by(write(tmp_path, text)) == ["scatter_split"]


@pytest.mark.parametrize(
    ("opset", "text"),
    [
        (9, "(float[s] x) => (int64[1] y) { y = ArgMin(x) }"),
        (18, "(int32[8] x) => (int64 y) { y = ArgMax<keepdims = 0, select_last_index = 1>(x) }"),
        (13, "(float[8] x) => (float[8] y) { y = Hardmax(x) }"),
        (13, "(float[4] x, float[2,4,1] m) => (float[2,1] y) { y = MatMul(x, m) }"),
    ],
)
def test_a_vector(tmp_path, opset, text):
    assert repaired_by(write(tmp_path, text, opset)) == ["vector_as_row"]
