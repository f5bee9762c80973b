"""What TensorRT's parser makes of GridSample's modes. Only older releases, as on a GPU, err."""

import onnx
import pytest

from enginesmith.backends.tensorrt.spelling import respelled
from tests.support.builds import needs_rtx, normal, save_graph


@needs_rtx
@pytest.mark.parametrize("mode", ["linear", "cubic", "nearest"])
def test_each_mode_of_opset_20_reaches_its_layer(tmp_path, mode):
    from enginesmith.backends.tensorrt.compiler import _Network, trt

    text = f"""(float[1,1,4,4] x) => (float[1,1,16,16] y) {{
        y = GridSample<mode = "{mode}">(x, grid) }}"""
    path = save_graph(tmp_path, text, 20, grid=normal(1, 16, 16, 2))
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights")
    network = _Network(path)
    (layer,) = (one for one in network.definition if one.type == trt.LayerType.GRID_SAMPLE)
    layer.__class__ = trt.IGridSampleLayer
    assert layer.interpolation_mode.name == mode.upper()


def test_a_branch_is_respelled_too_and_a_resize_is_not(tmp_path):
    text = """(float[1,1,4,4] x, float[1,4,4,2] grid, bool c, float[4] s) => (float[1,1,4,4] y) {
        y = If<then_branch = t () => (float[1,1,4,4] a) { a = GridSample<mode = "cubic">(x, grid) },
            else_branch = e () => (float[1,1,4,4] b) { b = Resize<mode = "cubic">(x, , s) }>(c) }"""
    (branching,) = onnx.load_from_string(respelled(save_graph(tmp_path, text, 20))).graph.node
    assert [one.g.node[0].attribute[0].s for one in branching.attribute] == [b"bicubic", b"cubic"]
