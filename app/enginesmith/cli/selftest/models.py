"""The self-test's models. Each needs a part of TensorRT that the others do not."""

import json
from dataclasses import dataclass, field

import numpy as np
import onnx

from enginesmith.core.tensors import Array, Arrays


@dataclass(frozen=True)
class Check:
    name: str
    model: onnx.ModelProto
    requests: list[Arrays]
    options: dict[str, str] = field(default_factory=dict)
    # As a share of an output's largest value.
    tolerance: float = 0.01
    sample: Arrays | None = None
    # The same graph with other weights, for a refit.
    refitted: onnx.ModelProto | None = None
    # Connections that send the requests at once.
    clients: int = 1


_DENSE = "(float[n, 64] x) => (float[n, 16] y) { a = Gemm(x, w) b = Relu(a) y = Gemm(b, v) }"
_CONV = """(float[n, 16, h, w] x) => (float[n, 16, h, w] y) {
    a = Conv<pads = [1, 1, 1, 1]>(x, k) b = Relu(a) y = Conv<pads = [1, 1, 1, 1]>(b, k) }"""
_MASKED = """(int64[n, l] ids, int64[n, l] mask) => (float[n, 16] y)
    <int64[1] length = {1}, int64[1] last = {2}> {
    words = Gather(table, ids) real = Cast<to = 1>(mask) weights = Unsqueeze(real, last)
    kept = Mul(words, weights) y = ReduceSum<keepdims = 0>(kept, length) }"""
_EXPAND = "(float[1, 1] x, int64[2] size) => (float[a, b] y) { y = Expand(x, size) }"
_NONZERO = "(float[16] x) => (int64[1, k] y) { kept = Relu(x) y = NonZero(kept) }"
# Its output has a fixed size, but the GPU must still tell the host a size in the middle of a run.
_NONZERO_INSIDE = """(float[16] x) => (float[1, 1] y) {
    kept = Relu(x) places = NonZero(kept) picked = Gather(x, places) y = ReduceSum(picked) }"""
_NMS = """(float[1, 12, 4] boxes, float[1, 1, 12] scores) => (int64[k, 3] y)
    <int64[1] most = {8}, float[1] overlap = {0.5}, float[1] least = {0.2}> {
    y = NonMaxSuppression(boxes, scores, most, overlap, least) }"""
_STATE = """(float[1, n, 16] x, float[1, n, 16] h) => (float[1, n, 16] y) {
    all, y = GRU<hidden_size = 16, linear_before_reset = 1>(x, w, w, "", "", h) }"""
_BRANCH = """(float[2, 4] x) => (float[2, 4] y) <float zero = {0}> {
    total = ReduceSum<keepdims = 0>(x) positive = Greater(total, zero)
    y = If<then_branch = t () => (float[2, 4] a) { a = Relu(x) },
        else_branch = e () => (float[2, 4] b) { b = Neg(x) }>(positive) }"""


def checks() -> list[Check]:
    random = np.random.default_rng(0)

    def normal(*shape: int) -> Array:
        return random.standard_normal(shape, np.float32)

    def rows(*counts: int) -> list[Arrays]:
        return [{"x": normal(count, 64)} for count in counts]

    def ranged(*counts: int) -> dict[str, object]:
        corners = zip(("min", "opt", "max"), counts, strict=True)
        return {"x": {corner: [count, 64] for corner, count in corners}}

    dense, retrained = (_graph(_DENSE, w=normal(64, 64), v=normal(64, 16)) for _ in range(2))
    conv = _graph(_CONV, k=normal(16, 16, 3, 3) / 12)
    pictures = [{"x": normal(*shape)} for shape in ((1, 16, 16, 16), (2, 16, 9, 31))]
    sides = {"dims": "n=1:1:2,h=8:16:32,w=8:16:32"}
    profiles = json.dumps({"few": ranged(1, 2, 4), "many": ranged(5, 16, 64)})
    texts = [
        {"ids": random.integers(0, 100, (1, length)), "mask": np.ones((1, length), np.int64)}
        for length in (1, 5, 17, 30)
    ]
    sizes = {"size": {"min": [1, 1], "opt": [4, 4], "max": [16, 16], "values": True}}
    corners = random.uniform(0, 10, (1, 12, 2)).astype(np.float32)
    boxes = np.concatenate([corners, corners + 6], axis=2)
    scores = [np.linspace(0, top, 12, dtype=np.float32).reshape(1, 1, 12) for top in (1, 0.25)]
    return [
        Check("A free batch", dense, rows(1, 3, 32, 40)),
        Check(
            "Many clients (on a GPU: graphs on two streams)",
            dense,
            rows(*range(1, 9)) * 25,
            clients=16,
        ),
        Check("Several profiles", dense, rows(1, 4, 5, 64), {"profiles": profiles}),
        Check("Free picture sizes", conv, pictures, sides),
        Check(
            "Padded lengths",
            _graph(_MASKED, table=normal(100, 16)),
            texts * 4,
            {"dims": "n=1:2:4,l=1:16:32", "pad": "ids:0,mask:0"},
            clients=8,
        ),
        Check(
            "Shape tensors",
            _graph(_EXPAND),
            [{"x": normal(1, 1), "size": np.array(size)} for size in ([3, 5], [16, 1])],
            {"profiles": json.dumps({"sizes": sizes})},
        ),
        Check("NonZero", _graph(_NONZERO), [{"x": normal(16)} for _ in range(3)]),
        Check("NonZero inside", _graph(_NONZERO_INSIDE), [{"x": normal(16)} for _ in range(3)]),
        Check(
            "NonMaxSuppression",
            _graph(_NMS),
            [{"boxes": boxes, "scores": one} for one in scores],
        ),
        Check(
            "A recurrent state",
            _graph(_STATE, w=normal(1, 48, 16) / 4),
            [{"x": normal(1, n, 16), "h": normal(1, n, 16)} for n in (1, 3)],
            {"dims": "n=1:2:4"},
        ),
        Check("A branch on the data", _graph(_BRANCH), [{"x": normal(2, 4) + n} for n in (3, -3)]),
        Check("fp16", conv, pictures, sides | {"precision": "fp16"}, 0.03),
        Check("int8", dense, rows(1, 8), {"precision": "int8"}, 0.2, sample=rows(256)[0]),
        Check("Refit", dense, rows(1, 8), {"refit": "true"}, refitted=retrained),
    ]


def _graph(text: str, **weights: Array) -> onnx.ModelProto:
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> g {text}')
    for name, array in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model
