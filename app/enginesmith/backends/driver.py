"""NVIDIA's driver, and what to install for a GPU that TensorRT does not drive."""

import re
import subprocess
from importlib.metadata import distributions

from enginesmith.core.targets import Gpu

_OLDEST_COMPUTE_CAPABILITY = 7.5
_CUDA_12_DRIVER, _CUDA_13_DRIVER = 535, 580
_QUERY = ("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
_QUERY_SECONDS = 30


def driver_version() -> str | None:
    """Such as "580.65.06". nvidia-smi knows it even where CUDA cannot start."""
    try:
        answer = subprocess.run(_QUERY, capture_output=True, timeout=_QUERY_SECONDS).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    version = re.match(rb"\d+(\.\d+)+", answer)
    return version[0].decode() if version else None


def advice(gpu: Gpu, driver: str | None, installed: str | None = None) -> str:
    """`installed` is the edition that failed, "tensorrt" or "tensorrt-rtx"."""
    if float(gpu.compute_capability) < _OLDEST_COMPUTE_CAPABILITY:
        return (
            f"TensorRT needs compute capability {_OLDEST_COMPUTE_CAPABILITY}, and this GPU has "
            f"{gpu.compute_capability}. Hide it with CUDA_VISIBLE_DEVICES."
        )
    release = int(driver.partition(".")[0]) if driver else _CUDA_13_DRIVER
    if release < _CUDA_12_DRIVER:
        return f"Update the driver to {_CUDA_13_DRIVER} or later."
    extra = "tensorrt-cu12" if release < _CUDA_13_DRIVER else "tensorrt"
    if release < _CUDA_13_DRIVER and any(distributions(name=f"{installed}-cu13")):
        return f"CUDA 13 needs driver {_CUDA_13_DRIVER}. {_switch_to(extra)}"
    if installed != "tensorrt":
        return _switch_to(extra)
    return "Check that the GPU has free memory, and that this TensorRT release supports it."


def _switch_to(extra: str) -> str:
    return (
        f"Install enginesmith's '{extra}' extra in place of any other TensorRT: "
        f"'make run EDITION={extra}', or build the image with EDITION={extra}."
    )
