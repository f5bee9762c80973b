"""What the scripts here share. Each is run as: SCRIPT PORT MODEL ROW_SHAPE"""

import json
import os
import sys

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

# Kept in the environment, as worker processes are started with other arguments.
PORT, MODEL, SHAPE = json.loads(os.environ.setdefault("PEER", json.dumps(sys.argv[1:4])))
ROW_SHAPE = json.loads(SHAPE)


def open_model():
    """A function from a batch to the first output, with the options that enginesmith uses."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(MODEL, options)
    return lambda batch: session.run(None, {"x": batch})[0]


def read_row(data):
    return np.frombuffer(data, np.float32).reshape(ROW_SHAPE)
