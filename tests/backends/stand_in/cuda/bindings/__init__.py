"""Lists an L4 that is not there, or fails as CUDA_STAND_IN_ERROR says.

Its device memory is the host's, and its work is done at once. It is no GPU run.
CUDA_STAND_IN_MEMORY names a JSON file, in which a test says how many bytes are "free".
"""

import ctypes
import itertools
import json
import os
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np

error = os.environ.get("CUDA_STAND_IN_ERROR")
driver = Mock()
driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 8
driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 9
driver.cuInit = lambda _: (SimpleNamespace(name=error) if error else 0,)
driver.cuDeviceGetCount = lambda: (0, 1)
driver.cuDeviceGet = driver.cuCtxSetCurrent = lambda _: (0, 0)
driver.cuDevicePrimaryCtxRetain = lambda _: (0, 0) if free_bytes() else _REFUSED
driver.cuDeviceGetAttribute = lambda attribute, _: (0, attribute)
driver.cuDeviceGetName = lambda *_: (0, b"NVIDIA L4\0\0")
driver.cuDeviceGetUuid_v2 = lambda _: (0, SimpleNamespace(bytes=bytes(16)))
driver.cuDeviceTotalMem = lambda _: (0, 24 * 2**30)
driver.cuMemGetInfo = lambda: (0, free_bytes(), 24 * 2**30)

# What this process holds, by handle: its kind, and the thing itself.
_held = {}
_handles = itertools.count(1)
_capturing = {}
_status = [0]
driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY = SimpleNamespace(name="CUDA_ERROR_OUT_OF_MEMORY")
_REFUSED = (driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY,)


def stated_memory():
    path = os.environ.get("CUDA_STAND_IN_MEMORY")
    return json.loads(Path(path).read_text()) if path else {}


def free_bytes():
    return stated_memory().get("free", 24 * 2**30)


def hold(kind, thing=None, handle=None):
    handle = handle or next(_handles)
    assert handle not in _held
    _held[handle] = kind, thing
    _report()
    return 0, handle


def let_go(handle):
    del _held[handle]
    _report()
    return (0,)


def enqueue(stream, work):
    if stream in _capturing:
        _capturing[stream].append(work)
    else:
        work()


def fail_for_good():
    _status[0] = SimpleNamespace(name="CUDA_ERROR_ILLEGAL_ADDRESS")


def _report():
    """How much of each kind it holds, in a file named for this process."""
    if folder := os.environ.get("CUDA_STAND_IN_LEDGERS"):
        counts = Counter(kind for kind, _ in list(_held.values()))
        Path(folder, str(os.getpid())).write_text(json.dumps(counts))


def _allocate(size):
    if size > free_bytes():
        return _REFUSED
    memory = np.empty(min(size, 2**26), np.uint8)  # Larger ones are scratch, and stay untouched.
    return hold("memory", memory, memory.ctypes.data)


def _copy(target, source, size, _stream):
    ctypes.memmove(target, source, size)
    return _status


def _begin_capture(stream, _mode):
    _capturing[stream] = []
    return (0,)


def _launch(graph, _stream):
    for work in _held[graph][1]:
        work()
    return (0,)


driver.cuMemAlloc = _allocate
driver.cuMemHostRegister = lambda address, *_: hold("pin", handle=address)
driver.cuStreamCreateWithPriority = lambda *_: hold("stream")
driver.cuMemFree = driver.cuMemHostUnregister = let_go
driver.cuStreamDestroy = driver.cuGraphExecDestroy = let_go
driver.cuMemcpyHtoDAsync = driver.cuMemcpyDtoHAsync = _copy
driver.cuStreamQuery = driver.cuStreamSynchronize = lambda _: _status
driver.cuStreamBeginCapture = _begin_capture
driver.cuStreamEndCapture = lambda stream: (0, _capturing.pop(stream))
driver.cuGraphInstantiate = lambda works, _: hold("graph", works)
driver.cuGraphDestroy = lambda _: (0,)
driver.cuGraphLaunch = _launch
