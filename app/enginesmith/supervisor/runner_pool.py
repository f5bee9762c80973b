"""This host's runners: started on demand, evicted under a budget, replaced when they end."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import replace

from enginesmith.catalog.records import BuildRecord
from enginesmith.core.placement import Resident, excess, place
from enginesmith.core.targets import Host
from enginesmith.supervisor.backoff import Backoff, after_crash, after_failed_load, after_no_room
from enginesmith.supervisor.capacity import Capacity, device_of
from enginesmith.supervisor.catalog_writes import CatalogWrites
from enginesmith.supervisor.routing import EngineState
from enginesmith.supervisor.runner_process import RunnerProcess, RunnerSetup

log = logging.getLogger(__name__)

_LOADS_AT_ONCE = 2
# A new runner cannot be evicted until those who waited for it have had time to use it.
_SETTLING_SECONDS = 1.0
_NONE = Backoff()


class RunnerPool:
    def __init__(
        self,
        setup: RunnerSetup,
        host: Host,
        writes: CatalogWrites,
        last_request: Callable[[BuildRecord], float],
        on_change: Callable[[], None],
    ) -> None:
        self._setup = setup
        self._capacity = Capacity(setup.settings, host)
        self._writes = writes
        self._last_request = last_request
        self._on_change = on_change
        self._tasks: dict[RunnerProcess, asyncio.Task[None]] = {}
        self._current: dict[str, RunnerProcess] = {}
        self._demanded: dict[str, BuildRecord] = {}
        self._backoffs: dict[str, Backoff] = {}
        self.restarts = 0

    @property
    def runners(self) -> list[RunnerProcess]:
        """Retiring ones included."""
        return list(self._tasks)

    @property
    def is_loading(self) -> bool:
        return bool(self._demanded) or any(runner.state == "loading" for runner in self._tasks)

    def state_of(self, build: BuildRecord) -> EngineState:
        if not self._capacity.budgets_for(build):
            return EngineState("unavailable", self._capacity.why_not_here(build))
        if build.verification and build.verification.passed is False:
            reason = f"Its engine failed verification: {build.verification.reason}"
            return EngineState("unavailable", reason, failed=True)
        runner, backoff = self._current.get(build.id), self._backoffs.get(build.id, _NONE)
        if runner and runner.state == "ready":
            return EngineState(
                "ready", address=runner.address, device="gpu" if runner.gpu else "cpu"
            )
        if runner or build.id in self._demanded:
            return EngineState("loading", backoff.reason, failed=backoff.unloadable)
        if backoff.unloadable:
            is_due = time.monotonic() >= backoff.retry_at
            return EngineState("unloaded" if is_due else "unavailable", backoff.reason, failed=True)
        return EngineState("unloaded")

    def last_used(self, runner: RunnerProcess) -> float:
        return max(runner.ready_since or time.time(), self._last_request(runner.build))

    def demand(self, build: BuildRecord) -> bool:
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
        self._backoffs = {b: backoff for b, backoff in self._backoffs.items() if b in build_ids}
        self._capacity.forget_all_but(build_ids)

    def advance(self, kept: Collection[str]) -> bool:
        """Start what is demanded, evicting all but `kept` for it. True if any state changed."""
        changed = False
        for build in list(self._demanded.values()):
            loading = sum(runner.state == "loading" for runner in self._tasks)
            is_due = time.monotonic() >= self._backoffs.get(build.id, _NONE).retry_at
            if is_due and loading < _LOADS_AT_ONCE:
                changed |= self._try_start(build, kept)
        # An engine may turn out larger than expected, or grow.
        for device, residents in self._residents(kept).items():
            changed |= self._evict(excess(self._capacity.budgets[device], residents))
        return changed

    def has_room_for(self, build: BuildRecord) -> bool:
        size, budgets = self._capacity.expected_bytes(build), self._capacity.budgets_for(build)
        return place(size, budgets, self._residents(kept=self._current)) is not None

    async def close(self, seconds: float) -> None:
        self.keep_only(())
        if tasks := list(self._tasks.values()):
            await asyncio.wait(tasks, timeout=seconds)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def _try_start(self, build: BuildRecord, kept: Collection[str]) -> bool:
        size, budgets = self._capacity.expected_bytes(build), self._capacity.budgets_for(build)
        plan = place(size, budgets, self._residents(kept, eventually=True))
        if plan is None:
            del self._demanded[build.id]
            earlier, reason = self._backoffs.get(build.id, _NONE), self._capacity.why_no_room(build)
            self._backoffs[build.id] = after_no_room(earlier, reason, time.monotonic())
            return True
        device, victims = plan
        if not all(_has_settled(self._current[victim]) for victim in victims):
            return False
        # Memory is free only once a runner has exited.
        held = sum(runner.memory_bytes for runner in self._tasks if device_of(runner.gpu) == device)
        if victims or held + size > budgets[device]:
            return self._evict(victims)
        del self._demanded[build.id]
        # By model, as a new version takes over the requests of the old one.
        on_cpu = {build.model} | {one.build.model for one in self._current.values() if not one.gpu}
        gpu = self._capacity.gpus[device]
        runner = RunnerProcess(self._setup, build, gpu, size, len(on_cpu), self._ready)
        self._current[build.id] = runner
        ladder_cap = self._capacity.ladder_cap(budgets[device])
        self._tasks[runner] = asyncio.create_task(self._attend(runner, ladder_cap))
        return True

    def _evict(self, victims: list[str]) -> bool:
        for build_id in victims:
            build = self._current[build_id].build
            log.info("Evicting %s version %d to make room", build.model, build.version)
            self.retire(build_id)
        return bool(victims)

    def _ready(self, runner: RunnerProcess) -> None:
        build = runner.build
        log.info("Loaded %s version %d", build.model, build.version)
        self._capacity.record_loaded(build, runner.memory_bytes)
        self._writes.add_speed(build, runner.speed)
        if backoff := self._backoffs.get(build.id):
            self._backoffs[build.id] = replace(backoff, reason=None, unloadable=False)
        if runner.verification:
            self._writes.add_verification(build, runner.verification)
        self._on_change()

    async def _attend(self, runner: RunnerProcess, ladder_cap: int) -> None:
        try:
            ending = await runner.live(ladder_cap)
        finally:
            del self._tasks[runner]
        if runner.state != "retiring":
            del self._current[runner.build.id]
            self._back_off(runner, ending)
        self._on_change()

    def _back_off(self, runner: RunnerProcess, ending: str) -> None:
        build, now, failure = runner.build, time.monotonic(), runner.failure
        earlier = self._backoffs.get(build.id, _NONE)
        if failure:
            backoff = after_failed_load(earlier, failure.reason, now)
        else:
            served_for = time.time() - runner.ready_since if runner.ready_since else None
            backoff = after_crash(earlier, f"Its runner {ending}.", now, served_for)
        self._backoffs[build.id] = backoff
        log.warning("%s version %d is not serving. %s", build.model, build.version, backoff.reason)
        if not backoff.unloadable:
            self._demanded[build.id] = build
            self.restarts += 1
        if failure and failure.damaged:
            self._writes.add_repair(build)
        elif backoff.unloadable and runner.gpu and build.target and not build.target.device:
            # It was built with no GPU. One that is built on this GPU may do better.
            self._writes.add_rebuild(build, build.target.on(runner.gpu))
        if runner.verification and not runner.ready_since:
            self._writes.add_verification(build, runner.verification)

    def _residents(
        self, kept: Collection[str], eventually: bool = False
    ) -> dict[int, list[Resident]]:
        residents = defaultdict(list)
        for build_id, runner in self._current.items():
            evictable = (eventually or _has_settled(runner)) and build_id not in kept
            resident = Resident(build_id, runner.memory_bytes, self.last_used(runner), evictable)
            residents[device_of(runner.gpu)].append(resident)
        return residents


def _has_settled(runner: RunnerProcess) -> bool:
    return runner.ready_since is not None and time.time() - runner.ready_since > _SETTLING_SECONDS
