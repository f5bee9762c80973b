"""The installed TensorRT, and every difference between 10, 11 and RTX."""

import importlib
import importlib.util
import os
from pathlib import Path
from typing import Any

from enginesmith.targets import Target

IS_RTX = importlib.util.find_spec("tensorrt") is None
trt: Any = importlib.import_module("tensorrt_rtx" if IS_RTX else "tensorrt")

NAME = "tensorrt-rtx" if IS_RTX else "tensorrt"
VERSION: str = trt.__version__
# Strong typing is whole from 10.12 on.
OLDEST_VERSION = (1, 4) if IS_RTX else (10, 12)
_RELEASE = tuple(int(part) for part in VERSION.split(".")[:2])
IS_SUPPORTED = _RELEASE >= OLDEST_VERSION
BUILDS_WITHOUT_GPU = IS_RTX
HAS_INT8_CONVOLUTIONS = not IS_RTX or _RELEASE >= (1, 7)


def target(compute_capability: str | None) -> Target:
    return Target(NAME, VERSION, compute_capability)


def create_network(builder: Any) -> Any:
    # The flag's value differs between the editions.
    return builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))


class TimingCache:
    """Kernel timings that shorten later builds on 10 and 11. RTX times nothing."""

    def __init__(self, config: Any, path: Path) -> None:
        self._path = path
        self._cache = None
        if not IS_RTX:
            self._cache = config.create_timing_cache(_read(path))
            if self._cache is None or not config.set_timing_cache(self._cache, False):
                self._cache = config.create_timing_cache(b"")
                config.set_timing_cache(self._cache, False)

    def save(self) -> None:
        if self._cache is not None:
            _write(self._path, self._cache.serialize())


class ContextFactory:
    """Makes contexts whose working memory is ours. On RTX they share a cache of kernels."""

    def __init__(self, engine: Any, cache_path: Path) -> None:
        self._engine = engine
        self._cache_path = cache_path
        self._cache: Any = None
        self._configs: dict[bool, Any] = {}
        if IS_RTX:
            self._configs = {graphs: self._runtime_config(graphs) for graphs in (False, True)}

    def create(self, own_graphs: bool = False) -> Any:
        """With `own_graphs`, RTX captures CUDA graphs by itself; 10 and 11 cannot."""
        if IS_RTX:
            return self._engine.create_execution_context(self._configs[own_graphs])
        return self._engine.create_execution_context(
            trt.ExecutionContextAllocationStrategy.USER_MANAGED
        )

    def save_cache(self) -> None:
        if self._cache is not None:
            _write(self._cache_path, self._cache.serialize())

    def _runtime_config(self, graphs: bool) -> Any:
        config = self._engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(
            trt.ExecutionContextAllocationStrategy.USER_MANAGED
        )
        # Otherwise a warmed shape would run, and be captured with, slower stand-in kernels.
        config.dynamic_shapes_kernel_specialization_strategy = (
            trt.DynamicShapesKernelSpecializationStrategy.EAGER
        )
        if graphs:
            config.cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
        if self._cache is None:
            self._cache = config.create_runtime_cache()
            if stored := _read(self._cache_path):
                self._cache.deserialize(stored)  # A stale cache is refused, and stays empty.
        config.set_runtime_cache(self._cache)
        return config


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
