"""The installed TensorRT, and every difference between 10, 11 and RTX."""

import importlib
import importlib.util
import os
from pathlib import Path
from typing import Any

from enginesmith.backends.cuda.interface import Cuda
from enginesmith.core.targets import Target

IS_RTX = importlib.util.find_spec("tensorrt") is None
trt: Any = importlib.import_module("tensorrt_rtx" if IS_RTX else "tensorrt")

NAME = "tensorrt-rtx" if IS_RTX else "tensorrt"
VERSION: str = trt.__version__
# Strong typing is whole from 10.12 on.
OLDEST_VERSION = (1, 4) if IS_RTX else (10, 12)
_RELEASE = tuple(int(part) for part in VERSION.split(".")[:2])
IS_SUPPORTED = _RELEASE >= OLDEST_VERSION
BUILDS_WITHOUT_GPU = IS_RTX
COMPILES_AT_RUN_TIME = IS_RTX
# It runs them in its workspace, on the GPU, as it builds.
TIMES_KERNELS = not IS_RTX
HAS_INT8_CONVOLUTIONS = not IS_RTX or _RELEASE >= (1, 7)
# At a few shapes, its answers are far off. 1.6 is right at those.
HAS_WRONG_SHAPES = IS_RTX and _RELEASE < (1, 6)
# RTX lets a kernel start before the one ahead of it ends. On 1.4, answers are then often wrong.
DEPENDENT_LAUNCH_IS_SAFE = not IS_RTX


def target(cuda: Cuda | None) -> Target:
    if cuda is None:
        return Target(NAME, VERSION)
    return Target(NAME, VERSION, cuda.compute_capability(), cuda.gpu_model())


def create_network(builder: Any) -> Any:
    # The flag's value differs between the editions.
    return builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))


def create_config(builder: Any) -> Any:
    config = builder.create_builder_config()
    if not IS_RTX:
        # Or every shape takes the working memory of its profile's largest. RTX has it on.
        config.set_preview_feature(trt.PreviewFeature.RUNTIME_ACTIVATION_RESIZE_10_10, True)
    return config


class TimingCache:
    """Holds kernel timings that shorten later builds on 10 and 11. RTX times nothing."""

    def __init__(self, config: Any, path: Path) -> None:
        self._path = path
        self._cache = None
        if TIMES_KERNELS:
            self._cache = config.create_timing_cache(_read(path))
            if self._cache is None or not config.set_timing_cache(self._cache, False):
                self._cache = config.create_timing_cache(b"")
                config.set_timing_cache(self._cache, False)

    def save(self) -> None:
        if self._cache is not None:
            _write(self._path, self._cache.serialize())


class ContextFactory:
    """Makes contexts whose working memory is ours. On RTX they share one cache of kernels."""

    def __init__(self, engine: Any, cache_path: Path) -> None:
        self._engine = engine
        self._cache_path = cache_path
        self._cache: Any = None
        self._config = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if IS_RTX:
            config = engine.create_runtime_config()
            config.set_execution_context_allocation_strategy(self._config)
            # Kernels specialized for a shape are often wrong on 1.4 to 1.6, and no faster.
            config.dynamic_shapes_kernel_specialization_strategy = (
                trt.DynamicShapesKernelSpecializationStrategy.NONE
            )
            self._cache = config.create_runtime_cache()
            if stored := _read(cache_path):
                self._cache.deserialize(stored)  # A stale cache is refused, and stays empty.
            config.set_runtime_cache(self._cache)
            self._config = config

    def create(self) -> Any:
        return self._engine.create_execution_context(self._config)

    def save_cache(self) -> None:
        if self._cache is not None:
            _write(self._cache_path, self._cache.serialize())

    def close(self) -> None:
        """Frees the config, the cache and the engine.

        Each of these must outlive the one before it.
        """
        del self._config, self._cache, self._engine


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""


def _write(path: Path, data: Any) -> None:
    partial = path.with_suffix(f".{os.getpid()}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(data)
        partial.replace(path)
    except OSError:
        # A cache only saves time, so a full disk must not fail the work that filled it.
        partial.unlink(missing_ok=True)
