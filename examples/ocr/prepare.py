"""Writes PaddleOCR's three models, which the package `rapidocr` holds, beside this file.

Each gets a few more nodes, so that less data crosses to the GPU and back.
"""

from importlib.metadata import distribution
from pathlib import Path

import onnx
from onnx import compose, parser, version_converter

OPSET = 17
SOURCES = {
    "detector": "PP-OCRv6_det_small.onnx",
    "classifier": "ch_ppocr_mobile_v2.0_cls_mobile.onnx",
    "recognizer": "PP-OCRv6_rec_small.onnx",
}
# The models take BGR planes from -1 to 1, which are four times the bytes of RGB pixels.
HEAD = """
head (uint8[batch, HEIGHT, WIDTH, 3] pixels) => (float[batch, 3, HEIGHT, WIDTH] planes)
<int64[3] bgr = {2, 1, 0}, float grey = {127.5}> {
    floats = Cast <to = 1> (pixels)
    rgb = Transpose <perm = [0, 3, 1, 2]> (floats)
    swapped = Gather <axis = 1> (rgb, bgr)
    centred = Sub (swapped, grey)
    planes = Div (centred, grey)
}"""
SIZES = {
    "detector": ("height", "width"),
    "classifier": ("48", "192"),
    "recognizer": ("48", "width"),
}
TAILS = {
    "detector": """
    tail (float[batch, 1, height, width] result) => (float[batch, 1, height, width] text_map) {
        text_map = Identity (result)
    }""",
    "classifier": """
    tail (float[batch, 2] result) => (float[batch, 2] directions) {
        directions = Identity (result)
    }""",
    # A long line has 15 MB of probabilities, and only the best of each step is needed.
    "recognizer": """
    tail (float[batch, steps, classes] result)
    => (int64[batch, steps] characters, float[batch, steps] scores) {
        characters = ArgMax <axis = 2, keepdims = 0> (result)
        scores = ReduceMax <axes = [2], keepdims = 0> (result)
    }""",
}


def wrapped(model: onnx.ModelProto, role: str) -> onnx.ModelProto:
    """Returns the model between the head and its role's tail."""
    body = compose.add_prefix(version_converter.convert_version(model, OPSET), "paddle/").graph
    del body.value_info[:]
    height, width = SIZES[role]
    head = parser.parse_graph(HEAD.replace("HEIGHT", height).replace("WIDTH", width))
    graph = compose.merge_graphs(head, body, [("planes", body.input[0].name)])
    tail = parser.parse_graph(TAILS[role])
    graph = compose.merge_graphs(graph, tail, [(body.output[0].name, "result")])
    del graph.value_info[:]
    opsets = [onnx.helper.make_opsetid("", OPSET)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8)


def write(models: dict[str, onnx.ModelProto], folder: Path) -> None:
    for role, model in models.items():
        onnx.save(wrapped(model, role), folder / f"{role}.onnx")
    metadata = {entry.key: entry.value for entry in models["recognizer"].metadata_props}
    (folder / "characters.txt").write_text(metadata["character"], encoding="utf-8")


def published() -> dict[str, onnx.ModelProto]:
    source = Path(str(distribution("rapidocr").locate_file("rapidocr/models")))
    return {role: onnx.load(source / file) for role, file in SOURCES.items()}


if __name__ == "__main__":
    write(published(), Path(__file__).parent)
