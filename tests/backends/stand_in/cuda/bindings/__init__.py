"""Lists an L4 that is not there, or fails as CUDA_STAND_IN_ERROR says. It can run nothing."""

import os
from types import SimpleNamespace
from unittest.mock import Mock

error = os.environ.get("CUDA_STAND_IN_ERROR")
driver = Mock()
driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 8
driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 9
driver.cuInit = lambda _: (SimpleNamespace(name=error) if error else 0,)
driver.cuDeviceGetCount = lambda: (0, 1)
driver.cuDeviceGet = driver.cuDevicePrimaryCtxRetain = driver.cuCtxSetCurrent = lambda _: (0, 0)
driver.cuDeviceGetAttribute = lambda attribute, _: (0, attribute)
driver.cuDeviceGetName = lambda *_: (0, b"NVIDIA L4\0\0")
driver.cuDeviceGetUuid_v2 = lambda _: (0, SimpleNamespace(bytes=bytes(16)))
driver.cuDeviceTotalMem = lambda _: (0, 24 * 2**30)
driver.cuMemGetInfo = lambda: (0, 24 * 2**30, 24 * 2**30)
