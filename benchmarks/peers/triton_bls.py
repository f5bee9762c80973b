"""A model for Triton's Python backend that calls two others in turn, by business logic scripting.

Each model's output has the name of the next one's input, so no tensor is rebuilt between them.
"""

import asyncio
import json
import os
import sys
from pathlib import Path

import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, _arguments):
        setup = json.loads(Path(__file__).with_name("setup.json").read_text())
        sys.path[:0] = json.loads(os.environ["PEER_PATH"])
        import numpy

        from benchmarks.peers.triton_tensors import as_array

        self.numpy, self.as_array = numpy, as_array
        self.steps, self.joins = setup["steps"], setup["joins"]
        self.memory = triton.PreferredMemory(triton.TRITONSERVER_MEMORY_CPU, 0)

    async def execute(self, requests):
        tensors = [request.inputs()[0] for request in requests]
        if self.joins and len(tensors) > 1:
            results = await self.call_joined(tensors)
        else:
            results = await asyncio.gather(*map(self.call, tensors))
        return [triton.InferenceResponse([result]) for result in results]

    async def call(self, tensor):
        for model, output in self.steps:
            request = triton.InferenceRequest(
                model_name=model,
                inputs=[tensor],
                requested_output_names=[output],
                preferred_memory=self.memory,
            )
            response = await request.async_exec()
            if response.has_error():
                raise triton.TritonModelException(response.error().message())
            (tensor,) = response.output_tensors()
        return tensor

    async def call_joined(self, tensors):
        """Makes one call for a whole batch of requests, which have one row each."""
        batch = self.numpy.concatenate([self.as_array(one) for one in tensors])
        result = await self.call(triton.Tensor.from_dlpack(tensors[0].name(), batch.__dlpack__()))
        rows = self.as_array(result).copy()
        return [triton.Tensor.from_dlpack(result.name(), row[None].__dlpack__()) for row in rows]
