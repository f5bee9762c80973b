"""A model for Triton's Python backend that runs our engine, on our warm ladder and CUDA graphs,
copying straight from Triton's own shared memory, pinned."""

import ctypes
import json
import os
import sys
from functools import partial
from pathlib import Path

import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, _arguments):
        setup = json.loads(Path(__file__).with_name("setup.json").read_text())
        sys.path[:0] = json.loads(os.environ["PEER_PATH"])
        import msgspec
        import numpy as np

        from benchmarks.peers.triton_tensors import as_array
        from enginesmith.backends import ladder, load_engine, shape_selection, stacking
        from enginesmith.backends.cuda import open_cuda
        from enginesmith.backends.interface import BackendConfig
        from enginesmith.core.signature import Signature
        from enginesmith.runner import warmup

        self.signature = msgspec.convert(setup["signature"], Signature)
        config = BackendConfig(Path(setup["cache_dir"]), gpu=setup["backend"] == "tensorrt")
        self.engine = load_engine(setup["backend"], Path(setup["engine"]), self.signature, config)
        for line in Path("/proc/self/maps").read_text().splitlines():
            if config.gpu and "triton_python_backend_shm_region" in line:
                start, end = (int(address, 16) for address in line.split()[0].split("-"))
                region = (ctypes.c_uint8 * (end - start)).from_address(start)
                open_cuda("cuda-bindings").pin(np.ctypeslib.as_array(region))
        ladder.LANES = 1  # An instance runs one batch at a time; several instances overlap.
        warm = warmup.WarmLadder(self.engine, self.signature, 2**34)
        warm.fill()
        self.lane = warm.lanes[0] if warm.lanes else None
        self.selector = shape_selection.ShapeSelector(self.signature, rounds=bool(self.lane))
        for run_shape, seconds in warm.seconds.items():
            self.selector.record_warm(run_shape, seconds)
        self.names = [spec.name for spec in self.signature.inputs]
        self.as_array = as_array
        self.stack, self.with_rows = stacking.stack, partial(ladder.with_rows, self.signature)

    def execute(self, requests):
        parts = [
            {
                name: self.as_array(triton.get_input_tensor_by_name(request, name))
                for name in self.names
            }
            for request in requests
        ]
        counts = [len(part[self.names[0]]) for part in parts]
        wanted = {name for request in requests for name in request.requested_output_names()}
        outputs, responses, row = self.run(parts, sum(counts), wanted), [], 0
        for request, count in zip(requests, counts, strict=True):
            names = request.requested_output_names()
            tensors = [
                triton.Tensor.from_dlpack(name, outputs[name][row : row + count].__dlpack__())
                for name in names
            ]
            responses.append(triton.InferenceResponse(tensors))
            row += count
        return responses

    def run(self, parts, rows, wanted):
        shapes = tuple(parts[0][name].shape for name in self.names)
        if self.lane is None:
            return self.engine.run(
                self.stack(self.signature, parts, self.with_rows(shapes, rows)), 0
            )
        run_shape = self.selector.choose(self.selector.key(None, shapes, ()), rows).run_shape
        if self.signature.padding:
            parts = [self.stack(self.signature, parts, self.with_rows(run_shape.shapes, rows))]
        self.lane.start(run_shape, parts, wanted)
        while not self.lane.done():
            pass
        return self.lane.outputs()
