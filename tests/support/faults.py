"""Models that really fail, each at a node named `fault`, and the reproducers of their builds."""

import io
import json
import zipfile

import numpy as np
import onnx

from tests.support.builds import normal, save_graph


def unexplained(folder):
    """With rows=1:2:4, TensorRT-RTX 1.7 speaks only of a one-hot layer."""
    text = """(float[rows, 4] x) => (float[rows, 4] y) {
        [first] a = Relu(x)  [harmless] b = Hardmax <axis = 1> (a)  [sum] c = Add(a, b)
        [fault] d = Hardmax <axis = 0> (c)  [last] y = Add(d, x)
    }"""
    return save_graph(folder, text)


def aborting(folder):
    """TensorRT's parser divides by the block size."""
    text = """(float[1, 4, 2, 2] x) => (float[a, b, c, d] y) {
        [first] r = Relu(x)  [fault] s = DepthToSpace <blocksize = 0> (r)  [last] y = Neg(s)
    }"""
    return save_graph(folder, text)


def hanging(folder):
    """A tiny LSTM. The noise keeps its repair from being proved."""
    text = """(float[16, 1, 4] x) => (float[1, 1, 3] y) {
        [fault] u, h = LSTM <hidden_size = 3> (x, w, r)
        [noise] n = RandomNormalLike(h)  [last] y = Add(h, n)
    }"""
    return save_graph(folder, text, w=normal(1, 12, 4), r=normal(1, 12, 3))


def cancelling(folder):
    """In fp16, `fault` and `back` lose the small difference of their constants."""
    text = """(float[n, 16] x) => (float[n, 16] y) <float up = {3000.9}, float down = {3000}> {
        [first] a = MatMul(x, w)  [rectify] b = Relu(a)  [fault] c = Add(b, up)
        [back] d = Sub(c, down)  [second] e = MatMul(d, w)  [last] y = Neg(e)
    }"""
    return save_graph(folder, text, w=normal(16, 16) / 4)


class Reproducer:
    def __init__(self, content):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            self.files = {name: archive.read(name) for name in archive.namelist()}
        self.model = onnx.load_from_string(self.files["model.onnx"])
        self.nodes = [node.name for node in self.model.graph.node]
        self.profiles = json.loads(self.files["profiles.json"])

    def arrays(self, name):
        return dict(np.load(io.BytesIO(self.files[f"{name}.npz"])))
