"""TensorRT-RTX's builder under the standard name, with engines that all compute y = 2x.

They run on the stand-in for CUDA, which the value -1234 ruins. It is no GPU run.
That stand-in's file may state the bytes that a "row" needs to run, that a "weight" needs in a
compile, that a "kernel" needs which a compile can do without, and its least "workspace".
"""

import ctypes
import math

import numpy as np
import tensorrt_rtx as real
from cuda.bindings import enqueue, fail_for_good, free_bytes, hold, let_go, stated_memory

__version__ = "11.4.0"


def __getattr__(name):
    return getattr(real, name)


class Builder:
    def __init__(self, logger):
        self._logger, self._real = logger, real.Builder(logger)

    def __getattr__(self, name):
        return getattr(self._real, name)

    def build_serialized_network(self, network, config):
        log, severity, needs = self._logger.log, real.ILogger.Severity, stated_memory()
        workspace = config.get_memory_pool_limit(real.MemoryPoolType.WORKSPACE)
        log(severity.INFO, f"The workspace has {workspace // 2**20} MiB")
        if (size := needs.get("kernel", 0)) > workspace:
            log(severity.VERBOSE, f"1 skipped. Scratch requested: {size}, available: {workspace}")
        if needs.get("workspace", 0) > workspace:
            log(severity.ERROR, "no tactics to implement the operation within workspace limit")
            return None
        if (size := needs.get("weight", 0)) > free_bytes():
            log(severity.WARNING, f"Requested amount of GPU memory ({size} bytes) was refused.")
            log(severity.ERROR, "Error Code 2: OutOfMemory (no further information)")
            return None
        return self._real.build_serialized_network(network, config)


class _Held:
    def __init__(self, _parent):
        _, self._handle = hold(type(self).__name__)

    def __del__(self):
        let_go(self._handle)


class Runtime(_Held):
    def deserialize_cuda_engine(self, _plan):
        return Engine(self)


class Engine(_Held):
    num_io_tensors = 2

    def get_tensor_name(self, index):
        return "xy"[index]

    def get_tensor_mode(self, name):
        return real.TensorIOMode.INPUT if name == "x" else real.TensorIOMode.OUTPUT

    def get_tensor_dtype(self, _name):
        return real.float32

    def get_tensor_location(self, _name):
        return real.TensorLocation.DEVICE

    def create_execution_context(self, _strategy):
        return Context(self)


class Context(_Held):
    def set_optimization_profile_async(self, *_):
        return True

    def set_input_shape(self, _name, shape):
        self._shape = shape
        return True

    def get_tensor_shape(self, _name):
        return self._shape

    def set_tensor_address(self, name, address):
        setattr(self, name, address)
        return True

    def infer_shapes(self):
        return []

    def update_device_memory_size_for_shapes(self):
        return self._shape[0] * stated_memory().get("row", 0)

    def set_device_memory(self, *_):
        pass

    def execute_async_v3(self, stream):
        floats = ctypes.c_float * math.prod(self._shape)
        x, y = (np.ctypeslib.as_array(floats.from_address(one)) for one in (self.x, self.y))
        enqueue(stream, lambda: fail_for_good() if -1234 in x else np.multiply(x, 2, out=y))
        return True
