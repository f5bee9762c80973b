"""Requests, and plain ONNX Runtime's answers to them."""

import numpy as np
import onnxruntime
from PIL import Image

from benchmarks.sweeps.published import decoding
from benchmarks.sweeps.published.models import MODELS

# The sides that each model with a free picture size is tried at.
SIDES = {"efficientnet": range(128, 641), "ocr-detection": range(32, 1281, 32)}


def stored(folder):
    return [dict(np.load(file)) for file in sorted(folder.glob("request-*.npz"))]


def at_random_sizes(folder, count):
    """The stored pictures, resized."""
    random, sides = np.random.default_rng(0), SIDES[folder.name]
    pictures = [item for request in stored(folder) for item in request.items()]
    requests = []
    for index, size in enumerate(random.choice(len(sides) ** 2, count, replace=False)):
        name, batch = pictures[index % len(pictures)]
        size = [sides[place] for place in divmod(size, len(sides))]
        planes = [Image.fromarray(plane).resize(size, Image.BILINEAR) for plane in batch[0]]
        requests.append({name: np.stack(planes)[None]})
    return requests


def at_lengths(folder, lengths):
    """The longest stored text, cut short before its closing token."""
    longest = max(stored(folder), key=lambda request: request["input_ids"].shape[1])
    return [
        {name: row[:, [*range(length - 1), -1]] for name, row in longest.items()}
        for length in lengths
    ]


def decoded(folder):
    """Returns the requests and answers of whole decodings, from the first decoder's requests."""
    model = MODELS[folder.stem]
    first_folder = folder.with_name(model.follows)
    first, later = answerer(first_folder), answerer(folder)
    steps = [
        step
        for request in stored(first_folder)
        for step in decoding.steps(request, first(request), later, model.end_token)
    ]
    return tuple(zip(*steps, strict=True))


def answers(folder, requests):
    return list(map(answerer(folder), requests))


def answerer(folder):
    """Returns a function that answers a request to the folder's model."""
    options = onnxruntime.SessionOptions()
    # Builds run beside it.
    options.intra_op_num_threads = 2
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(folder / "model.onnx", options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda request: dict(zip(names, map(_tensor, session.run(None, request)), strict=True))


def _tensor(output):
    if isinstance(output, list):  # A ZipMap's: a dict of classes for each row.
        return np.array([[row[label] for label in sorted(row)] for row in output], np.float32)
    return output.astype(str) if output.dtype == object else output
