"""ONNX Runtime as the judge of a service's answers."""

import numpy as np
import onnxruntime


class Reference:
    def __init__(self, model):
        """`model` is a path or an ONNX message."""
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 4
        source = model.SerializeToString() if hasattr(model, "SerializeToString") else str(model)
        self._session = onnxruntime.InferenceSession(source, options)

    def __call__(self, inputs):
        names = [tensor.name for tensor in self._session.get_outputs()]
        return dict(zip(names, self._session.run(names, inputs), strict=True))


def relative_error(outputs, expected):
    """The largest difference in any output, as a part of that output's largest value."""
    assert {k: (v.shape, v.dtype) for k, v in outputs.items()} == {
        k: (expected[k].shape, expected[k].dtype) for k in outputs
    }
    return max(
        np.abs(found.astype(float) - expected[name]).max() / (np.abs(expected[name]).max() or 1)
        for name, found in outputs.items()
    )
