"""Reads tensors in Triton's Python backend, whose own bridge gets numpy 2's types wrong."""

import numpy as np


class _Capsule:
    def __init__(self, tensor):
        self.capsule = tensor.to_dlpack()

    def __dlpack__(self, **_):
        return self.capsule


def as_array(tensor):
    return np.from_dlpack(_Capsule(tensor))
