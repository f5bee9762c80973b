"""Times what no service can avoid: one compile with one profile, a load and a first run.

python -m benchmarks.bare_build MODEL BACKEND

Free sizes are taken as a batch of up to 32 and lengths of up to 512.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from enginesmith.backends import load_engine, open_compiler
from enginesmith.backends.cuda.bindings import list_gpus
from enginesmith.backends.interface import BackendConfig, DeviceError
from enginesmith.core.profiles import Profile, Range
from enginesmith.core.signature import Signature
from enginesmith.core.tensors import FREE


def _range(shape):
    def at(batch, length):
        return tuple(
            size if size != FREE else length if axis else batch for axis, size in enumerate(shape)
        )

    return Range(at(1, 1), at(8, 128), at(32, 512))


def _has_gpu():
    try:
        return bool(list_gpus())
    except DeviceError:
        return False


def measure(model, backend, folder):
    config = BackendConfig(folder, gpu=backend == "tensorrt" and _has_gpu())
    silent = SimpleNamespace(log=lambda *_: None, progress=lambda *_: None)
    compiler, plan = open_compiler(backend, config, silent), folder / "engine"
    inputs = compiler.parse(model).inputs
    ranges = {spec.name: _range(spec.shape) for spec in inputs}
    profiles = [Profile("default", ranges)]
    started, used = time.monotonic(), time.process_time()
    parsed = compiler.compile(model, profiles, plan)
    figures = {"compile": time.monotonic() - started}
    if config.gpu or backend == "onnxruntime":
        signature = Signature(parsed.inputs, parsed.outputs, profiles)
        row = {spec.name: np.ones((1, *ranges[spec.name].opt[1:]), spec.dtype) for spec in inputs}
        load_engine(backend, plan, signature, config).run(row, 0)
        figures["first_run"] = time.monotonic() - started - figures["compile"]
    totals = {"seconds": time.monotonic() - started, "cpu_seconds": time.process_time() - used}
    return {key: round(value, 2) for key, value in (totals | figures).items()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(measure(Path(sys.argv[1]), sys.argv[2], Path(scratch))), flush=True)
    os._exit(0)
