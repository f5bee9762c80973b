"""Runs whatever shapes come, with buffers that grow. Slower than a lane, and blocking."""

from collections import defaultdict

import numpy as np

from enginesmith.backends.cuda.buffers import DeviceBuffer
from enginesmith.backends.interface import OutOfMemory
from enginesmith.backends.tensorrt.context import Binding, Context, Plan
from enginesmith.backends.tensorrt.edition import trt
from enginesmith.core.tensors import FREE, Array, Arrays, Shape


class _SizedLater(trt.IOutputAllocator):  # type: ignore[misc]
    """Allocates an output whose size TensorRT learns only while it runs."""

    def __init__(self, buffer: DeviceBuffer) -> None:
        trt.IOutputAllocator.__init__(self)
        self._buffer = buffer
        self.shape: Shape = ()

    def reallocate_output_async(
        self, name: str, memory: int, size: int, alignment: int, stream: int
    ) -> int:
        return self._buffer.reserve(size)

    def notify_shape(self, name: str, shape: Shape) -> None:
        self.shape = tuple(shape)


class AnyShape:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._cuda = plan.cuda
        self._stream = plan.cuda.create_stream()
        self._contexts: dict[int, Context] = {}
        self._scratch = DeviceBuffer(plan.cuda)
        self._buffers: dict[str, DeviceBuffer] = defaultdict(lambda: DeviceBuffer(plan.cuda))
        self._sized_later: dict[str, _SizedLater] = {}

    def device_bytes(self) -> int:
        return self._scratch.size + sum(buffer.size for buffer in list(self._buffers.values()))

    def context(self, profile: int) -> Context:
        self._cuda.bind_thread()
        if profile not in self._contexts:
            self._contexts[profile] = Context(self._plan, profile, self._stream)
        return self._contexts[profile]

    def free(self) -> None:
        """Frees its contexts and buffers, which the next run makes again."""
        self._contexts.clear()
        for buffer in (self._scratch, *self._buffers.values()):
            buffer.free()

    def run(self, inputs: Arrays, profile: int) -> Arrays:
        arrays = [np.asarray(inputs[b.spec.name], b.dtype, order="C") for b in self._plan.inputs]
        shapes = tuple(array.shape for array in arrays)
        context = self.context(profile)
        # Shape inference writes to these, and they still point at the last request's answer.
        for binding in self._plan.outputs:
            if binding.on_host:
                context.bind(binding, 0)
        context.set_shapes(shapes)
        try:
            for binding, array in zip(self._plan.inputs, arrays, strict=True):
                self._place(context, binding, array)
            self._scratch.reserve(context.scratch_size())
            known = [
                self._prepare(context, binding, shape)
                for binding, shape in zip(self._plan.outputs, context.output_shapes(), strict=True)
            ]
        except MemoryError as error:
            raise OutOfMemory(f"{error} for these shapes") from None
        context.set_scratch(self._scratch)
        context.enqueue_in_order()
        self._cuda.wait(self._stream)
        return {
            binding.spec.name: self._fetch(binding, array)
            for binding, array in zip(self._plan.outputs, known, strict=True)
        }

    def _place(self, context: Context, binding: Binding, array: Array) -> None:
        if binding.on_host:
            context.bind_values(binding, array)
            return
        address = self._buffers[binding.name].reserve(array.nbytes)
        if array.nbytes:
            self._cuda.upload(address, array.ctypes.data, array.nbytes, self._stream)
        context.bind(binding, address)

    def _prepare(self, context: Context, binding: Binding, shape: Shape) -> Array | None:
        buffer = self._buffers[binding.name]
        if FREE in shape:
            if binding.name not in self._sized_later:
                self._sized_later[binding.name] = _SizedLater(buffer)
            context.native.set_output_allocator(binding.name, self._sized_later[binding.name])
            context.bind(binding, 0)
            return None
        array = np.empty(shape, binding.dtype)
        context.bind(
            binding, array.ctypes.data if binding.on_host else buffer.reserve(array.nbytes)
        )
        return array

    def _fetch(self, binding: Binding, array: Array | None) -> Array:
        if array is None:
            array = np.empty(self._sized_later[binding.name].shape, binding.dtype)
        if array.nbytes and not binding.on_host:
            address = self._buffers[binding.name].address
            self._cuda.download(array.ctypes.data, address, array.nbytes, self._stream)
            self._cuda.wait(self._stream)
        return array.astype(binding.spec.dtype, copy=False)
