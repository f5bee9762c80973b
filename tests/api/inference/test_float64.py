"""float64 inputs of an engine that computes them as float32."""

import numpy as np
import pytest

from enginesmith.answering.validation import Validator
from enginesmith.core.errors import InvalidInput
from tests.support.builds import built, needs_rtx, save_graph
from tests.support.service import output

ELAPSED = "(double[N] t) => (double[N] y) <double start = {1700000000}> { y = Sub(t, start) }"


@needs_rtx
def test_tensorrt_takes_no_large_value_that_float32_would_change(tmp_path):
    signature = built(tmp_path, save_graph(tmp_path, ELAPSED), "tensorrt").signature

    def check(*values):
        return Validator(signature, "tensorrt").part({"t": np.array(values)}, None).pieces

    assert check(0.1, 2.0**24, 1.7e9, np.inf, np.nan) == ()
    for value in (1_700_000_001.0, -(2.0**24) - 1, 1e300):
        with pytest.raises(InvalidInput, match="backend=onnxruntime") as refused:
            check(0.1, value)
    assert any(isinstance(part, dict) for part in refused.value.details["error_parts"])


def test_onnx_runtime_keeps_every_digit(tmp_path, service):
    name = service.deploy(save_graph(tmp_path, ELAPSED), backend="onnxruntime")["model"]
    assert output(service.infer(name, {"t": [1_700_000_001.5]})).tolist() == [1.5]
