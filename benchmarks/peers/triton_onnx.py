"""A model for Triton's Python backend that runs the model.onnx beside it, on ONNX Runtime.

It stands in for Triton's own ONNX Runtime backend, which no package holds.
"""

import json
import os
import sys
from pathlib import Path

import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, _arguments):
        sys.path[:0] = json.loads(os.environ["PEER_PATH"])
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        from benchmarks.peers.triton_tensors import as_array

        self.as_array = as_array
        self.session = onnxruntime.InferenceSession(Path(__file__).with_name("model.onnx"))

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        inputs = {tensor.name(): self.as_array(tensor) for tensor in request.inputs()}
        names = list(request.requested_output_names())
        outputs = zip(names, self.session.run(names, inputs), strict=True)
        tensors = [triton.Tensor.from_dlpack(name, array.__dlpack__()) for name, array in outputs]
        return triton.InferenceResponse(tensors)
