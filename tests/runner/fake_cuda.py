"""CUDA, and TensorRT's own objects, for the real engine and lanes to run on. It is no GPU run.

Device memory is the host's, and every engine computes y = 2x. As on a GPU, work only queues on
a stream, so code that reads a result too early gets old data.
"""

import ctypes
import math
from collections import deque
from functools import partial
from weakref import WeakSet

import numpy as np

from enginesmith.backends.cuda.graphs import NotCaptured
from enginesmith.backends.cuda.interface import Cuda
from tests.support.packages import require

# Values of x for which a run is refused: as a bad input, and for lack of memory.
POISON, HUGE = -1, -2


class Stream:
    def __init__(self, is_urgent):
        self.is_urgent, self.work, self.is_capturing = is_urgent, deque(), False


class FakeCuda(Cuda):
    def __init__(self, capacity=math.inf):
        self.capacity, self.streams, self.is_held = capacity, [], False
        self.queries = 0
        self.memory, self.contexts, self.context_bytes = {}, WeakSet(), 0

    def used(self):
        return sum(size for size, _ in self.memory.values()) + self.context_bytes * len(
            self.contexts
        )

    def bind_thread(self):
        pass

    def compute_capability(self):
        return "8.9"

    def gpu_model(self):
        return "NVIDIA L4"

    def free_and_total(self):
        return self.capacity - self.used(), self.capacity

    def allocate(self, size):
        if self.used() + size > self.capacity:
            raise MemoryError("the GPU is out of memory")
        memory = np.full(min(size, 2**20), 255, np.uint8)  # Larger ones are scratch, and unused.
        self.memory[memory.ctypes.data] = size, memory
        return memory.ctypes.data

    def free(self, address):
        del self.memory[address]

    def pin(self, memory):
        pass

    def create_stream(self, urgent=False):
        self.streams.append(Stream(urgent))
        return self.streams[-1]

    def upload(self, target, source, size, stream):
        stream.work.append(partial(ctypes.memmove, target, source, size))

    download = upload

    def idle(self, stream):
        """Does one piece of the stream's work each time that it is asked."""
        self.queries += 1
        if stream.work and not self.is_held:
            stream.work.popleft()()
        return not stream.work

    def wait(self, stream):
        while stream.work:
            stream.work.popleft()()

    def release(self):
        self.memory.clear()


class FakeGraph:
    def __init__(self, stream, enqueue, dependent_launch):
        stream.is_capturing = True
        is_enqueued, stream.is_capturing = enqueue(), False
        if not is_enqueued:
            raise NotCaptured("the run was refused")
        self._work = stream.work.pop()

    def launch(self, stream):
        stream.work.append(self._work)

    def destroy(self):
        del self._work


class NativeEngine:
    """Also stands in for its runtime and its factory of contexts."""

    num_io_tensors = 2

    def __init__(self, cuda, on_run, scratch_bytes, is_on_host, checks_inputs):
        """One that `checks_inputs` refuses POISON and HUGE, and so cannot be captured."""
        self.cuda, self.on_run, self.scratch_bytes = cuda, on_run, scratch_bytes
        self.is_on_host, self.checks_inputs = is_on_host, checks_inputs
        # Whether a graph goes wrong once its context is given another shape.
        self.keeps_shape_in_context = False
        self.messages = require("enginesmith.backends.tensorrt.messages").MESSAGES
        self.trt = require("enginesmith.backends.tensorrt.edition").trt

    def deserialize_cuda_engine(self, _plan):
        return self

    def get_tensor_name(self, index):
        return "xy"[index]

    def get_tensor_mode(self, name):
        return self.trt.TensorIOMode.INPUT if name == "x" else self.trt.TensorIOMode.OUTPUT

    def get_tensor_dtype(self, _name):
        return self.trt.float32

    def get_tensor_location(self, name):
        is_on_host = self.is_on_host and name == "x"
        return self.trt.TensorLocation.HOST if is_on_host else self.trt.TensorLocation.DEVICE

    def create(self):
        if self.cuda.used() + self.cuda.context_bytes > self.cuda.capacity:
            return self.refuse("CUDNN_STATUS_INTERNAL_ERROR")  # As RTX 1.4 says it.
        self.cuda.contexts.add(context := NativeContext(self))
        return context

    def refuse(self, reason):
        self.messages.log(self.trt.ILogger.Severity.ERROR, reason)


class NativeContext:
    def __init__(self, engine):
        self._engine, self._addresses = engine, {}

    def set_optimization_profile_async(self, *_):
        return True

    def set_input_shape(self, _name, shape):
        self._shape = shape
        return True

    def get_tensor_shape(self, _name):
        return self._shape

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        return True

    def infer_shapes(self):
        return []

    def update_device_memory_size_for_shapes(self):
        return self._engine.scratch_bytes(self._shape)

    def set_device_memory(self, *_):
        pass

    def execute_async_v3(self, stream):
        engine, floats = self._engine, ctypes.c_float * math.prod(self._shape)
        x, y = (
            np.ctypeslib.as_array(floats.from_address(self._addresses[name])).reshape(self._shape)
            for name in "xy"
        )
        if engine.checks_inputs:
            if stream.is_capturing:
                return False
            engine.cuda.wait(stream)
            for value, reason in ((POISON, "poisoned"), (HUGE, "out of memory")):
                if (x == value).any():
                    x[...] = 0
                    return engine.refuse(reason)

        def run():
            is_spoilt = engine.keeps_shape_in_context and self._shape != x.shape
            np.multiply(x, 3 if is_spoilt else 2, out=y)
            engine.on_run(stream, y)

        stream.work.append(run)
        return True
