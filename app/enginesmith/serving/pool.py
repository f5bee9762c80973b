"""This host's runners: started on demand, evicted under a budget, restarted with back-off."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass

import psutil

from enginesmith.backends.interface import PROCESS_BYTES
from enginesmith.catalog.records import Build
from enginesmith.findings import Verification
from enginesmith.placement import Resident, place, serving_runtimes
from enginesmith.serving import ladder
from enginesmith.serving.routes import EngineState
from enginesmith.serving.runner_process import RunnerProcess, RunnerSetup
from enginesmith.targets import Gpu, Host

log = logging.getLogger(__name__)

_CPU = -1
_CPU_PROCESS_BYTES = 64 * 2**20
_LOADS_AT_ONCE = 2
# A new runner cannot be evicted until those who waited for it have had time to use it.
_SETTLING_SECONDS = 1.0
# A runner that lived this long has its earlier crashes forgiven.
_STABLE_SECONDS = 60.0
_CRASHES_WHILE_LOADING = 3


@dataclass
class _Setback:
    count: int = 0
    retry_at: float = 0.0
    reason: str | None = None
    # Until the retry, other builds serve in its place. Otherwise requests wait for it.
    unavailable: bool = False


class RunnerPool:
    def __init__(self, setup: RunnerSetup, host: Host, on_change: Callable[[], None]) -> None:
        self._setup = setup
        self._host = host
        self._on_change = on_change
        self._runtimes = serving_runtimes(host, setup.settings.build_gpus)
        self._tasks: dict[RunnerProcess, asyncio.Task[None]] = {}
        self._current: dict[str, RunnerProcess] = {}
        self._demanded: dict[str, Build] = {}
        self._setbacks: dict[str, _Setback] = {}
        self._measured_bytes: dict[str, int] = {}
        # For the owner to take and record.
        self.damaged: list[Build] = []
        self.verified: list[tuple[str, Verification]] = []
        self.restarts = 0

    @property
    def runners(self) -> list[RunnerProcess]:
        """Retiring ones included."""
        return list(self._tasks)

    @property
    def is_loading(self) -> bool:
        return bool(self._demanded) or any(runner.state == "loading" for runner in self._tasks)

    def state_of(self, build: Build) -> EngineState:
        if not self._devices(build):
            return EngineState("unavailable", self._why_not_here(build))
        if build.verification and build.verification.passed is False:
            reason = f"Its engine failed verification: {build.verification.reason}"
            return EngineState("unavailable", reason, failed=True)
        runner, setback = self._current.get(build.id), self._setbacks.get(build.id, _Setback())
        if runner and runner.state == "ready":
            return EngineState("ready", address=runner.address)
        if runner or build.id in self._demanded:
            return EngineState("loading", setback.reason)
        if setback.unavailable and time.monotonic() < setback.retry_at:
            return EngineState("unavailable", setback.reason, failed=True)
        return EngineState("unloaded")

    def demand(self, build: Build) -> bool:
        """False if that changes nothing."""
        if is_new := self.state_of(build).state == "unloaded":
            self._demanded[build.id] = build
        return is_new

    def retire(self, build_id: str) -> None:
        self._demanded.pop(build_id, None)
        if runner := self._current.pop(build_id, None):
            runner.retire()

    def keep_only(self, build_ids: Collection[str]) -> None:
        for build_id in [*self._current, *self._demanded]:
            if build_id not in build_ids:
                self.retire(build_id)

    def forget_all_but(self, build_ids: Collection[str]) -> None:
        for memory in (self._setbacks, self._measured_bytes):
            for build_id in [build_id for build_id in memory if build_id not in build_ids]:
                del memory[build_id]

    def advance(self, last_used: Callable[[Build], float], kept: Collection[str]) -> bool:
        """Start what is demanded, evicting all but `kept` for it. True if any state changed."""
        changed = False
        for build in list(self._demanded.values()):
            loading = sum(runner.state == "loading" for runner in self._tasks)
            retry_at = self._setbacks.get(build.id, _Setback()).retry_at
            if loading < _LOADS_AT_ONCE and time.monotonic() >= retry_at:
                changed |= self._try_start(build, last_used, kept)
        # An engine may turn out larger than expected, or grow.
        for device, budget in self._budgets(self._all_devices()).items():
            residents = {device: self._residents(last_used, kept)[device]}
            if len(residents[device]) > 1 and (plan := place(0, {device: budget}, residents)):
                changed |= self._evict(plan[1])
        return changed

    def has_room_for(self, build: Build) -> bool:
        residents = self._residents(lambda _: 0.0, kept=self._current)
        return (
            place(self._expected_bytes(build), self._budgets(self._devices(build)), residents)
            is not None
        )

    async def close(self, seconds: float) -> None:
        self.keep_only(())
        if tasks := list(self._tasks.values()):
            await asyncio.wait(tasks, timeout=seconds)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def _try_start(
        self, build: Build, last_used: Callable[[Build], float], kept: Collection[str]
    ) -> bool:
        devices = self._devices(build)
        budgets, size = self._budgets(devices), self._expected_bytes(build)
        plan = place(size, budgets, self._residents(last_used, kept))
        if plan is None:
            if place(size, budgets, self._residents(last_used, kept, eventually=True)):
                return False
            del self._demanded[build.id]
            reason = (
                f"It needs about {size // 2**20} MiB, and the budget of "
                f"{max(budgets.values()) // 2**20} MiB lacks that beside what is kept loaded. "
                "Raise ENGINESMITH_MEMORY_BUDGET_MB, or turn keep_loaded off for one."
            )
            self._setbacks[build.id] = _Setback(0, time.monotonic() + 5, reason, unavailable=True)
            return True
        device, victims = plan
        # Memory is free only once a runner has exited.
        held = sum(runner.memory_bytes for runner in self._tasks if _device_of(runner) == device)
        if victims or held + size > budgets[device]:
            return self._evict(victims)
        del self._demanded[build.id]
        runner = RunnerProcess(self._setup, build, devices[device], size, self._heard)
        self._current[build.id] = runner
        self._tasks[runner] = asyncio.create_task(
            self._attend(runner, self._ladder_cap(budgets[device]))
        )
        return True

    def _heard(self, runner: RunnerProcess) -> None:
        if runner.verification:
            self.verified.append((runner.build.id, runner.verification))
        self._on_change()

    def _evict(self, victims: list[str]) -> bool:
        for build_id in victims:
            build = self._current[build_id].build
            log.info("Evicting %s version %d to make room", build.model, build.version)
            self.retire(build_id)
        return bool(victims)

    async def _attend(self, runner: RunnerProcess, ladder_cap: int) -> None:
        try:
            ending = await runner.live(ladder_cap)
        finally:
            del self._tasks[runner]
        if runner.ready_since:
            self._measured_bytes[runner.build.id] = runner.memory_bytes
        if runner.state != "retiring":
            del self._current[runner.build.id]
            self._note_setback(runner, ending)
        self._on_change()

    def _note_setback(self, runner: RunnerProcess, ending: str) -> None:
        build, now = runner.build, time.monotonic()
        count = self._setbacks.get(build.id, _Setback()).count + 1
        if runner.ready_since and time.time() - runner.ready_since > _STABLE_SECONDS:
            count = 1
        reason = runner.failure.reason if runner.failure else f"Its runner {ending}."
        log.warning("%s version %d is not serving. %s", build.model, build.version, reason)
        if runner.failure or (not runner.ready_since and count >= _CRASHES_WHILE_LOADING):
            delay = 15 * 2 ** min(count - 1, 8)
            self._setbacks[build.id] = _Setback(count, now + delay, reason, unavailable=True)
            if runner.failure and runner.failure.damaged:
                self.damaged.append(build)
        else:
            delay = min(2 ** min(count - 1, 8) - 1, 30)
            self._setbacks[build.id] = _Setback(count, now + delay, reason)
            self._demanded[build.id] = build
            self.restarts += 1

    def _residents(
        self, last_used: Callable[[Build], float], kept: Collection[str], eventually: bool = False
    ) -> dict[int, list[Resident]]:
        residents, now = defaultdict(list), time.time()
        for build_id, runner in self._current.items():
            since = runner.ready_since or now
            evictable = build_id not in kept and (eventually or now - since > _SETTLING_SECONDS)
            used = max(since, last_used(runner.build))
            residents[_device_of(runner)].append(
                Resident(build_id, runner.memory_bytes, used, evictable)
            )
        return residents

    def _devices(self, build: Build) -> dict[int, Gpu | None]:
        return {
            runtime.gpu.index if runtime.gpu else _CPU: runtime.gpu
            for runtime in self._runtimes
            if build.target and runtime.target.runs(build.target)
        }

    def _all_devices(self) -> dict[int, Gpu | None]:
        return {_device_of(runner): runner.gpu for runner in self._current.values()}

    def _budgets(self, devices: dict[int, Gpu | None]) -> dict[int, int]:
        stated = (self._setup.settings.memory_budget_mb or 0) * 2**20
        return {
            device: stated
            or (gpu.memory_bytes * 4 // 5 if gpu else psutil.virtual_memory().total // 2)
            for device, gpu in devices.items()
        }

    def _ladder_cap(self, budget: int) -> int:
        return min(self._setup.settings.ladder_memory_mb * 2**20, budget // 2)

    def _expected_bytes(self, build: Build) -> int:
        assert build.artifacts is not None
        assert build.signature is not None
        if build.id in self._measured_bytes:
            return self._measured_bytes[build.id]
        if build.backend == "onnxruntime":
            return _CPU_PROCESS_BYTES + build.artifacts.engine.bytes
        warm = ladder.ladder_bytes(0, len(ladder.wanted_rungs(build.signature)))
        cap = self._ladder_cap(max(self._budgets(self._devices(build)).values()))
        return PROCESS_BYTES + build.artifacts.engine.bytes + min(warm, cap)

    def _why_not_here(self, build: Build) -> str:
        own = [r for r in self._host.runtimes if r.target.backend == build.backend]
        cause = next((r.reason for r in own if r.reason), None) or (
            f"This host runs {own[0].target}." if own else "TensorRT is not installed on this host."
        )
        return (
            f"Its engine is for {build.target}, which cannot run here. {cause} Serve it from a GPU "
            f"host, fetch it from /builds/{build.id}/engine, or build it with backend=onnxruntime."
        )


def _device_of(runner: RunnerProcess) -> int:
    return runner.gpu.index if runner.gpu else _CPU
