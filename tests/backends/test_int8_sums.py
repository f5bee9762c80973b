"""Large int8 products add up right, on a CPU without VNNI too."""

import numpy as np

from tests.support.models import graph
from tests.support.service import npz, output


def test_large_weights_times_large_values(service):
    model = graph("g (float[N, 4] x) => (y) <float[4, 1] w = {4, 4, 4, 4}> { y = MatMul(x, w) }")
    rows = np.random.default_rng(0).random((64, 4), np.float32)
    sample = ("sample", ("inputs.npz", npz(x=rows)))
    name = service.deploy(model, precision="int8", files=[sample])["model"]
    np.testing.assert_allclose(output(service.infer(name, {"x": [[0.9] * 4]})), [[14.4]], rtol=0.02)
