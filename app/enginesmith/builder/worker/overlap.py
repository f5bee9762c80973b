"""Decides which builds may run at the same time on one device."""

from collections.abc import Sequence
from dataclasses import dataclass

from enginesmith.builder.worker.build_process import Limits
from enginesmith.catalog.records import BuildRecord, Upload
from enginesmith.core.devices import BuildSlot
from enginesmith.system.resources import core_count
from enginesmith.system.settings import Settings

# A compile, the proofs beside it, and ONNX Runtime.
_CORES_PER_BUILD = 3
# The 90 MB MiniLM is allowed 5 GB, on the host and on the GPU.
_BASE_BYTES = 4 * 2**30
_COPIES_OF_WEIGHTS = 10


@dataclass(frozen=True)
class Need:
    """What one build asks of its device."""

    model: str
    memory_bytes: int
    # Timings decide its engine, and another build would distort them.
    is_timed: bool

    @classmethod
    def of(cls, build: BuildRecord, upload: Upload, slot: BuildSlot) -> "Need":
        size = sum(blob.bytes for blob in upload.blobs())
        times_kernels = any(target.name == "tensorrt" for target in slot.targets)
        chooses_device = build.options.fallback and slot.gpu is not None
        is_timed = times_kernels or chooses_device or build.options.precision == "auto"
        return cls(build.model, _BASE_BYTES + _COPIES_OF_WEIGHTS * size, is_timed)


@dataclass(frozen=True)
class Room:
    """What the builds on one device may take together."""

    builds: int
    memory_bytes: int

    @classmethod
    def of(cls, settings: Settings, slot: BuildSlot, slot_count: int) -> "Room":
        memory = Limits.of(settings).memory_bytes // slot_count
        if slot.gpu:  # The rest is for the engines that serve there.
            memory = min(memory, slot.gpu.memory_bytes // 2)
        cores = core_count() // max(slot_count - 1, 1)  # Beside GPUs, the CPU's slot is idle.
        return cls(settings.builds_at_once or max(cores // _CORES_PER_BUILD, 1), memory)

    def admits(self, new: Need, running: Sequence[Need]) -> bool:
        """Tells whether a build may join others. One model's builds keep their order."""
        together = [*running, new]
        return (
            len(together) <= self.builds
            and sum(one.memory_bytes for one in together) <= self.memory_bytes
            and not any(one.is_timed for one in together)
            and all(one.model != new.model for one in running)
        )
