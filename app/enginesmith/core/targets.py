"""What an engine needs in order to run, and what a host offers."""

import re
import sys
from dataclasses import dataclass, field, replace
from typing import Literal

from enginesmith.core.findings import Finding

Backend = Literal["tensorrt", "onnxruntime", "python"]
Device = Literal["cpu", "gpu"]

_BACKENDS: dict[str, Backend] = {"onnxruntime": "onnxruntime", "python": "python"}


@dataclass(frozen=True)
class Target:
    # "onnxruntime", "tensorrt", "tensorrt-rtx" or, for a pipeline, "python".
    name: str
    version: str
    # A compute capability such as "9.0". None for ONNX Runtime on a CPU, and for an RTX engine
    # built with no GPU, which runs on any GPU that its version supports.
    device: str | None = None
    # Such as "NVIDIA L4". A plan may deadlock on another model of the same compute capability.
    # ONNX Runtime needs none, and 0.1.0 stored none.
    gpu_model: str | None = None

    @property
    def backend(self) -> Backend:
        return _BACKENDS.get(self.name, "tensorrt")

    @property
    def is_gpu_fallback(self) -> bool:
        """ONNX Runtime on CUDA."""
        return self.backend == "onnxruntime" and self.device is not None

    @property
    def shares_contexts(self) -> bool:
        """Whether one context may give several CUDA graphs.

        NVIDIA advises a context for each graph, but on RTX each takes tens of MiB.
        """
        return self.name == "tensorrt-rtx"

    @property
    def device_kind(self) -> Device:
        return "gpu" if self.backend == "tensorrt" or self.device else "cpu"

    @property
    def labels(self) -> tuple[str, str]:
        """What a queued build may call it: its name, or the one that 0.1.0 gave it."""
        return str(self), str(replace(self, gpu_model=None))

    @property
    def file_name(self) -> str:
        return "-".join(re.findall(r"[\w.]+", str(self)))

    def on(self, gpu: "Gpu") -> "Target":
        model = gpu.name if self.backend == "tensorrt" else None
        return replace(self, device=gpu.compute_capability, gpu_model=model)

    def runs(self, engine: "Target") -> bool:
        """Tells whether a host with this target can load an engine built for `engine`."""
        if self.name != engine.name:
            return False
        if self.backend != "tensorrt":
            # A standard ONNX graph outlives upgrades and runs on any CPU. So does a pipeline.
            return engine.is_gpu_fallback or not self.is_gpu_fallback
        return (
            self.version == engine.version
            and engine.device in (None, self.device)
            and engine.gpu_model in (None, self.gpu_model)
        )

    def __str__(self) -> str:
        device = f" on compute capability {self.device}" if self.device else ""
        model = f" ({self.gpu_model})" if self.gpu_model else ""
        return f"{self.name} {self.version}{device}{model}"


PYTHON = Target("python", "{}.{}".format(*sys.version_info))


@dataclass(frozen=True)
class Gpu:
    index: int
    uuid: str
    name: str
    compute_capability: str
    memory_bytes: int


@dataclass(frozen=True)
class Runtime:
    """An installed runtime on one device."""

    target: Target
    can_build: bool
    can_run: bool
    # The GPU that it was seen to drive.
    gpu: Gpu | None = None
    # Why it cannot run engines, and what to install.
    cause: str | None = None
    fix: str | None = None

    @property
    def reason(self) -> str | None:
        return self.cause and f"{self.cause} {self.fix}"


@dataclass(frozen=True)
class Host:
    runtimes: list[Runtime] = field(default_factory=list)
    gpus: list[Gpu] = field(default_factory=list)
    driver_version: str | None = None
    # Also true of a GPU that CUDA cannot list, as the driver is broken.
    has_gpu: bool = False

    @property
    def warnings(self) -> list[Finding]:
        """Of GPUs that TensorRT does not drive."""
        driver = f" with driver {self.driver_version}" if self.driver_version else ""
        return [
            Finding("warning", "gpu_unused", f"A GPU{driver} is not used. {one.cause}", one.fix)
            for one in self.runtimes
            if self.has_gpu and one.target.backend == "tensorrt" and not one.can_run
        ]

    def running(self, backend: Backend) -> list[Runtime]:
        return [r for r in self.runtimes if r.can_run and r.target.backend == backend]
