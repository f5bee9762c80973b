"""This host's devices: which can run an engine, their budgets, and what an engine will take."""

from collections.abc import Collection, Mapping

from enginesmith.backends import ladder
from enginesmith.backends.interface import PROCESS_BYTES
from enginesmith.catalog.inventory import awaits_verification
from enginesmith.catalog.records import BuildRecord
from enginesmith.core.devices import serving_runtimes
from enginesmith.core.fixes import Fix, joined, offer
from enginesmith.core.targets import Gpu, Host
from enginesmith.system.resources import memory_bytes
from enginesmith.system.settings import Settings

_CPU = -1
_CPU_PROCESS_BYTES = 64 * 2**20
# A load can pause the other engines of its runner, so on the CPU only small ones share.
_SHARED_ENGINE_BYTES = 16 * 2**20
_LEAST_RUN_BYTES = 512 * 2**20


def device_of(gpu: Gpu | None) -> int:
    return gpu.index if gpu else _CPU


class Capacity:
    def __init__(self, settings: Settings, host: Host) -> None:
        self._host = host
        self._shares_gpus = settings.cuda != "pycuda"
        self._runtimes = serving_runtimes(host, settings.build_gpus)
        self._ladder_bytes = settings.ladder_memory_mb * 2**20
        self._run_bytes = (settings.run_memory_mb or 0) * 2**20
        self._measured_bytes: dict[tuple[str, bool], int] = {}
        stated = (settings.memory_budget_mb or 0) * 2**20
        self.gpus = {device_of(runtime.gpu): runtime.gpu for runtime in self._runtimes}
        self.budgets = {
            device: stated or (gpu.memory_bytes * 4 // 5 if gpu else memory_bytes() // 2)
            for device, gpu in self.gpus.items()
        }

    def budgets_for(self, build: BuildRecord) -> dict[int, int]:
        """Returns the budgets of the devices that can run it.

        A CPU stands in only where no GPU can.
        """
        able = [one for one in self._runtimes if build.target and one.target.runs(build.target)]
        devices = [device_of(runtime.gpu) for runtime in able]
        gpus = [device for device in devices if device != _CPU]
        return {device: self.budgets[device] for device in gpus or devices}

    def ladder_cap(self, budget: int) -> int:
        return min(self._ladder_bytes, budget // 2)

    def run_memory_bytes(self, budget: int) -> int:
        return self._run_bytes or max(budget // 2, _LEAST_RUN_BYTES)

    def suits_shared_runner(self, build: BuildRecord) -> bool:
        """Tells whether an engine may share a runner.

        On a GPU, its build must have run it, in a process of its own.
        """
        assert build.artifacts is not None
        if build.backend == "python":
            return False
        if _CPU in self.budgets_for(build):
            is_small = build.artifacts.engine.bytes <= _SHARED_ENGINE_BYTES
            return is_small and not awaits_verification(build)
        # On CUDA, each session of ONNX Runtime keeps a pool that only the driver can count.
        has_run = build.verification is not None and build.verification.passed is True
        return self._shares_gpus and build.backend == "tensorrt" and has_run

    def expected_bytes(self, build: BuildRecord, joins: bool) -> int:
        """Estimates an engine's memory and, with `joins`, in a runner that is there already."""
        assert build.artifacts is not None
        assert build.signature is not None
        budget = max(self.budgets_for(build).values())
        if (build.id, joins) in self._measured_bytes:
            # What has once run here may do so again, if need be alone.
            return min(self._measured_bytes[build.id, joins], budget)
        process = _CPU_PROCESS_BYTES if _CPU in self.budgets_for(build) else PROCESS_BYTES
        size = (0 if joins else process) + build.artifacts.engine.bytes
        if build.backend != "tensorrt":
            return size
        assert build.target is not None
        run_shapes = ladder.wanted_shapes(build.signature)
        warm = ladder.ladder_bytes(0, run_shapes, build.target.shares_contexts)
        return size + min(warm, self.ladder_cap(budget))

    def record_loaded(self, build: BuildRecord, has_joined: bool, size: int) -> None:
        self._measured_bytes[build.id, has_joined] = size

    def forget_all_but(self, build_ids: Collection[str]) -> None:
        sizes = self._measured_bytes.items()
        self._measured_bytes = {key: size for key, size in sizes if key[0] in build_ids}

    def why_not_here(self, build: BuildRecord) -> Fix | str:
        if build.backend == "python":
            return "It is a pipeline, and this host has them off. Set ENGINESMITH_PIPELINES=true."
        own = [r for r in self._host.runtimes if r.target.backend == build.backend]
        if not own:
            cause = "TensorRT is not installed on this host."
        elif own[0].can_run and not any(runtime in self._runtimes for runtime in own):
            cause = "ENGINESMITH_BUILD_GPUS sets all of this host's GPUs aside for builds."
        else:
            cause = own[0].reason or f"This host runs {own[0].target}."
        return joined(
            f"Its engine is for {build.target}, which cannot run here. {cause} Serve it from a GPU "
            f"host, or fetch it from /builds/{build.id}/engine.",
            offer("Or build it with {}.", backend="onnxruntime"),
        )

    def why_no_room_together(self, sizes: Mapping[str, int], budget: int) -> str:
        """Explains why a pipeline does not load. `sizes` has those of its group, by name."""
        needs = ", ".join(f"'{name}' {size // 2**20} MiB" for name, size in sizes.items())
        return (
            f"It and its models do not fit in the budget of {budget // 2**20} MiB together: "
            f"{needs}. Raise ENGINESMITH_MEMORY_BUDGET_MB, or turn keep_loaded off for a model."
        )

    def why_no_room(self, build: BuildRecord, size: int) -> str:
        budget = max(self.budgets_for(build).values())
        advice = "" if size > budget else ", or turn keep_loaded off for a model"
        return (
            f"It needs about {size // 2**20} MiB, and the budget of {budget // 2**20} MiB has no "
            f"room for that. Raise ENGINESMITH_MEMORY_BUDGET_MB{advice}."
        )
