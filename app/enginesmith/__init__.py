"""Upload an ONNX model, get a fast, verified TensorRT endpoint."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.3.0"

# ONNX Runtime reads this when it is imported, and nothing here may report to anyone.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

if TYPE_CHECKING:
    from enginesmith.client import *  # noqa: F403
else:

    def __getattr__(name):
        """The client and its errors, on first use, as every process of the service starts here."""
        if name[:1].isupper() and name in (client := import_module("enginesmith.client")).__all__:
            return getattr(client, name)
        raise AttributeError(f"module 'enginesmith' has no attribute '{name}'")
