"""Tiny detectors that find each picture's pure red and pure blue rectangle."""

import numpy as np
import onnx
from PIL import Image

from tests.support.models import graph
from tests.support.pictures import encoded

NAMES = "{0: 'red', 1: 'blue'}"

# `boxes` is [N, 2, 4] as centre and size in pixels, and `found` is [N, 2, 1].
_WEIGHTS = """
    float[2, 3, 1, 1] mix = {1, -1, -1, -1, -1, 1}, float half = {0.5}, float one = {1},
    float gain = {1000}, float zero = {0}, int64 last = {2}, int64[1] third = {2},
    float[2, 2] eye = {0.9, 0, 0, 0.8}"""
_FIND = """
    colour = Conv(x, mix)
    over = Sub(colour, half)
    steep = Mul(over, gain)
    inside = Clip(steep, zero, one)
    columns = ReduceMax <axes = [2], keepdims = 0> (inside)
    rows = ReduceMax <axes = [3], keepdims = 0> (inside)
    found = ReduceMax <axes = [2]> (rows)
    width = ReduceSum(columns, third)
    height = ReduceSum(rows, third)
    size = Concat <axis = 2> (width, height)
    right = CumSum <reverse = 1> (columns, last)
    below = CumSum <reverse = 1> (rows, last)
    to_right = Clip(right, zero, one)
    to_bottom = Clip(below, zero, one)
    x1 = ReduceSum(to_right, third)
    y1 = ReduceSum(to_bottom, third)
    end = Concat <axis = 2> (x1, y1)
    reach = Mul(size, half)
    centre = Sub(end, reach)
    boxes = Concat <axis = 2> (centre, size)
    scores = Mul(found, eye)"""


def _detector(shape, outputs, weights, nodes, metadata=(), more_inputs=""):
    head = f"g (float[{shape}] x{more_inputs}) => ({outputs}) <{_WEIGHTS}{weights}>"
    model = graph(f"{head} {{ {_FIND} {nodes} }}")
    onnx.helper.set_model_props(model, dict(metadata))
    return model


def yolo(shape="N, 3, 64, 64", anchors=3000, **metadata):
    """Finds each object twice: with a score of 0.9 or 0.8, and with half of that, a pixel off."""
    weights = f""", float[6] shift = {{1, 1, 0, 0, 0, 0}},
        float[6] weaken = {{1, 1, 1, 1, 0.5, 0.5}},
        int64[6] pads = {{0, {anchors - 4}, 0, 0, 0, 0}}"""
    nodes = """
        best = Concat <axis = 2> (boxes, scores)
        moved = Add(best, shift)
        worse = Mul(moved, weaken)
        both = Concat <axis = 1> (worse, best)
        padded = Pad(both, pads)
        y = Transpose <perm = [0, 2, 1]> (padded)"""
    return _detector(shape, f"float[{shape[0]}, 6, {anchors}] y", weights, nodes, metadata)


def detr(shape="N, 3, H, W"):
    """As Hugging Face exports one, with a mask and hidden states."""
    weights = """, float[2, 3] signs = {20, 0, 0, 0, 19, 0}, float[3] nothing = {0, 0, 10},
        int64[4] sides = {3, 2, 3, 2}"""
    nodes = """
        mask = Cast <to = 1> (pixel_mask)
        real = ReduceMin <axes = [1, 2]> (mask)
        seen = Mul(found, real)
        raised = Mul(seen, signs)
        logits = Add(raised, nothing)
        shape = Shape(x)
        extent = Gather(shape, sides)
        divisor = Cast <to = 1> (extent)
        pred_boxes = Div(boxes, divisor)
        hidden = Concat <axis = 2> (boxes, boxes)"""
    outputs = "float[N, 2, 8] hidden, float[N, 2, 3] logits, float[N, 2, 4] pred_boxes"
    model = _detector(shape, outputs, weights, nodes, more_inputs=", int64[N, 8, 8] pixel_mask")
    model.graph.input[0].name = "pixel_values"
    for node in model.graph.node:
        node.input[:] = ["pixel_values" if name == "x" else name for name in node.input]
    return model


def yolo_with(task, is_final=False, shape="1, 3, 64, 64"):
    """Finds each object once, with its mask, its centre and last corner, or an angle of 0.5."""
    weights = """, float[2, 2] ones = {1, 0, 0, 1}, float[2, 1] index = {0, 1},
        int64[6] pads = {0, 2998, 0, 0, 0, 0}"""
    nodes, outputs = "", ""
    match task:
        case "segment":
            extra, columns, outputs = "mix_of", 2, f", float[{shape[0]}, 2, 32, 32] maps"
            nodes = """mix_of = Mul(found, ones)
                share = AveragePool <kernel_shape = [2, 2], strides = [2, 2]> (inside)
                maps = Sub(share, half)"""
        case "pose":
            extra, columns, nodes = "centre, found, end, halved", 6, "halved = Mul(found, half)"
        case "obb":
            extra, columns, nodes = "angle", 1, "angle = Mul(found, half)"
    if is_final:
        box = "boxes" if task == "obb" else "start, end"
        nodes += f""" start = Sub(end, size)
            score = ReduceMax <axes = [2]> (scores)
            class = Mul(found, index)
            y = Concat <axis = 2> ({box}, score, class, {extra})"""
        table = f"2, {6 + columns}"
    else:
        nodes += f""" rows_of = Concat <axis = 2> (boxes, scores, {extra})
            padded = Pad(rows_of, pads)
            y = Transpose <perm = [0, 2, 1]> (padded)"""
        table = f"{6 + columns}, 3000"
    metadata = {"task": task, "names": NAMES, "kpt_shape": "[2, 3]", "end2end": str(is_final)}
    return _detector(shape, f"float[{shape[0]}, {table}] y{outputs}", weights, nodes, metadata)


def answering(side, metadata=(), **tables):
    """Gives these tables for every picture, which moves them far less than any tolerance."""
    outputs = ", ".join(f"float{[1, *table.shape]} {name}" for name, table in tables.items())
    nodes = " ".join(f"{name} = Add(nudge, stored_{name})" for name in tables)
    model = graph(f"""g (float[1, 3, {side}, {side}] x) => ({outputs}) <float tiny = {{1e-12}}> {{
        level = ReduceMean <axes = [0, 1, 2, 3], keepdims = 0> (x)
        nudge = Mul(level, tiny) {nodes} }}""")
    for name, table in tables.items():
        stored = onnx.numpy_helper.from_array(np.float32(table[None]), f"stored_{name}")
        model.graph.initializer.append(stored)
    onnx.helper.set_model_props(model, dict(metadata))
    return model


def rt_detr(**metadata):
    """Ultralytics' form: centre and size as shares of the picture, a score and a class."""
    table = np.tile([0.3, 0.3, 0.2, 0.2, 0.02, 1], (300, 1))
    table[:2] = [[0.6, 0.5, 0.3, 0.4, 0.9, 1], [0.2, 0.25, 0.3, 0.4, 0.7, 2]]
    return answering(64, metadata, y=table)


def scene(size, red=None, blue=None, kind="PNG"):
    """Green, with rectangles given as corners."""
    picture = Image.new("RGB", size, "lime")
    for colour, box in (("red", red), ("blue", blue)):
        if box:
            picture.paste(colour, box)
    return encoded(picture, kind)


def found(response):
    """For each picture, its labels and its boxes."""
    assert response.status_code == 200, response.text
    return [
        ([one["label"] for one in row], np.array([one["box"] for one in row]))
        for row in response.json()["detections"]
    ]
