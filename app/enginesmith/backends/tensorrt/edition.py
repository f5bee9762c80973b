"""The installed TensorRT, and every difference between 10, 11 and RTX."""

import importlib
import importlib.util
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from enginesmith.core.targets import Target
from enginesmith.core.tensors import FREE, Shape, TensorSpec

Family = tuple[int, ...]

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
# RTX lets a kernel start before the one ahead of it ends. On 1.4, answers are then often wrong.
DEPENDENT_LAUNCH_IS_SAFE = not IS_RTX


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


def kernel_family(specs: Sequence[TensorSpec], shapes: Sequence[Shape]) -> Family:
    """The free axes that have size 1. Only shapes that agree on them may share RTX's kernels.

    RTX 1.4 reuses what it compiled for a single token at up to 64, where the answers are wrong.
    """
    ones = {
        axis
        for spec, shape in zip(specs, shapes, strict=True)
        for axis, (declared, size) in enumerate(zip(spec.shape, shape, strict=False))
        if declared == FREE and size == 1
    }
    return tuple(sorted(ones)) if IS_RTX else ()


class ContextFactory:
    """Makes contexts whose working memory is ours. On RTX each family has a cache of kernels."""

    def __init__(self, engine: Any, cache_stem: Path) -> None:
        self._engine = engine
        self._cache_stem = cache_stem
        self._caches: dict[Family, Any] = {}
        self._configs: dict[Family, Any] = {}

    def create(self, family: Family) -> Any:
        if not IS_RTX:
            return self._engine.create_execution_context(
                trt.ExecutionContextAllocationStrategy.USER_MANAGED
            )
        if family not in self._configs:
            self._configs[family] = self._runtime_config(family)
        return self._engine.create_execution_context(self._configs[family])

    def save_cache(self) -> None:
        for family, cache in list(self._caches.items()):
            _write(self._cache_path(family), cache.serialize())

    def _cache_path(self, family: Family) -> Path:
        return Path("-".join(map(str, (self._cache_stem, *family))) + ".cache")

    def _runtime_config(self, family: Family) -> Any:
        config = self._engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(
            trt.ExecutionContextAllocationStrategy.USER_MANAGED
        )
        # Otherwise a warmed shape would run, and be captured with, slower stand-in kernels.
        config.dynamic_shapes_kernel_specialization_strategy = (
            trt.DynamicShapesKernelSpecializationStrategy.EAGER
        )
        self._caches[family] = cache = config.create_runtime_cache()
        if stored := _read(self._cache_path(family)):
            cache.deserialize(stored)  # A stale cache is refused, and stays empty.
        config.set_runtime_cache(cache)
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
