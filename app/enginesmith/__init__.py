"""Upload an ONNX model, get a fast, verified TensorRT endpoint."""

import os

__version__ = "0.1.0"

# ONNX Runtime reads this when it is imported, and nothing here may report to anyone.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
