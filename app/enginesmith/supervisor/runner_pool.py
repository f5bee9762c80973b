"""This host's loaded engines: started on demand, evicted under a budget, replaced when they end."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace

from enginesmith.backends.interface import BackendConfig
from enginesmith.catalog.inventory import awaits_proof
from enginesmith.catalog.records import BuildRecord
from enginesmith.core.devices import Resident, choose_device, excess, first_misfit
from enginesmith.core.targets import Host
from enginesmith.ipc.control_messages import RunnerEnded
from enginesmith.supervisor.backoff import Backoff, after_crash, after_failed_load, after_no_room
from enginesmith.supervisor.capacity import Capacity, device_of
from enginesmith.supervisor.catalog_writes import CatalogWrites
from enginesmith.supervisor.groups import Groups, uses_of
from enginesmith.supervisor.pipeline_process import PipelineProcess
from enginesmith.supervisor.residency import Residency
from enginesmith.supervisor.routing import EngineState
from enginesmith.supervisor.runner_process import Replica, RunnerProcess, RunnerSetup

log = logging.getLogger(__name__)

_LOADS_AT_ONCE = 2
_NONE = Backoff()


@dataclass
class Wishes:
    """What the models' settings ask for."""

    # The builds that may not be evicted, and how many replicas some should have.
    kept: set[str] = field(default_factory=set)
    replicas: dict[str, int] = field(default_factory=dict)
    # The models that share no runner.
    isolated: set[str] = field(default_factory=set)
    # By build, as the catalog has it now. A replica keeps the record that it was loaded with.
    records: Mapping[str, BuildRecord] = field(default_factory=dict)


class RunnerPool:
    def __init__(
        self,
        setup: RunnerSetup,
        host: Host,
        writes: CatalogWrites,
        last_request: Callable[[BuildRecord], float],
        on_change: Callable[[], None],
        serving_build: Callable[[str, int], BuildRecord | None],
    ) -> None:
        self._setup = setup
        self._capacity = Capacity(setup.settings, host)
        self._writes = writes
        self.residency = Residency(last_request)
        self._on_change = on_change
        self._runners: dict[RunnerProcess, asyncio.Task[None]] = {}
        # By build. None of these is retiring, and no list is empty.
        self._current: dict[str, list[Replica]] = {}
        self._demanded: dict[str, BuildRecord] = {}
        self._backoffs: dict[str, Backoff] = {}
        # The builds that were at work when a runner ended.
        self._suspects: set[str] = set()
        self._wishes = Wishes()
        self._groups = Groups(serving_build, self.state_of)
        self.restarts = 0

    @property
    def replicas(self) -> list[Replica]:
        """Retiring ones included."""
        return [replica for runner in self._runners for replica in runner.replicas.values()]

    @property
    def is_loading(self) -> bool:
        return bool(self._demanded) or any(one.state == "loading" for one in self.replicas)

    def state_of(self, build: BuildRecord) -> EngineState:
        if not self._capacity.budgets_for(build):
            return EngineState("unavailable", self._capacity.why_not_here(build))
        if build.verification and build.verification.passed is False:
            reason = f"Its engine failed verification: {build.verification.reason}"
            return EngineState("unavailable", reason, failed=True)
        if of_member := self._groups.why_unavailable(build):
            return EngineState("unavailable", of_member, failed=True)
        replicas, backoff = self._current.get(build.id, ()), self._backoffs.get(build.id, _NONE)
        if ready := [replica for replica in replicas if replica.state == "ready"]:
            addresses = tuple(replica.address for replica in ready)
            return EngineState(
                "ready", addresses=addresses, device="gpu" if ready[0].runner.gpu else "cpu"
            )
        if replicas or build.id in self._demanded:
            return EngineState("loading", backoff.reason, failed=backoff.unloadable)
        if backoff.unloadable:
            is_due = time.monotonic() >= backoff.retry_at
            return EngineState("unloaded" if is_due else "unavailable", backoff.reason, failed=True)
        return EngineState("unloaded", failed=self._groups.has_failed_member(build))

    def demand(self, build: BuildRecord) -> bool:
        """Asks for an engine to be loaded. Returns False if that changes nothing."""
        if is_new := self.state_of(build).state == "unloaded":
            self._demanded[build.id] = build
        return is_new

    def retire(self, build_id: str) -> None:
        self._demanded.pop(build_id, None)
        self._retire(list(self._current.get(build_id, ())))

    def replace_pipelines(self) -> None:
        """Kills the pipelines' processes, which are then started again."""
        for runner in self._runners:
            if isinstance(runner, PipelineProcess):
                runner.kill()

    def keep_only(self, build_ids: Collection[str]) -> None:
        for build_id in [*self._current, *self._demanded]:
            if build_id not in build_ids:
                self.retire(build_id)

    def forget_all_but(self, build_ids: Collection[str]) -> None:
        self._backoffs = {b: backoff for b, backoff in self._backoffs.items() if b in build_ids}
        self._suspects = {build for build in self._suspects if build in build_ids}
        self._capacity.forget_all_but(build_ids)

    def advance(self, wishes: Wishes) -> bool:
        """Starts what is demanded, evicting others for it. Returns True if any state changed."""
        kept = (wishes.records[build_id] for build_id in wishes.kept)
        members = {member.id for build in kept for member in self._groups.members(build)}
        self._wishes = wishes = replace(wishes, kept=wishes.kept | members)
        changed = self._advance_groups()
        for build in list(self._demanded.values()):
            if self._may_start(build) and self._groups.are_members_ready(build):
                changed |= self._try_start(build)
        for replicas in list(self._current.values()):
            changed |= self._follow_wishes(replicas)
        # An engine may turn out larger than expected, or grow.
        for device, residents in self._residents(wishes.kept).items():
            changed |= self._evict(excess(self._capacity.budgets[device], residents))
        return changed

    def has_room_for(self, build: BuildRecord) -> bool:
        members = (one for one in self._groups.members(build) if one.id not in self._current)
        return all(self._devices_with_room(one) for one in (build, *members))

    async def close(self, seconds: float) -> None:
        self.keep_only(())
        if tasks := list(self._runners.values()):
            await asyncio.wait(tasks, timeout=seconds)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def _advance_groups(self) -> bool:
        """Loads the models of the first pipeline that waits, and retires one that has lost any.

        Groups are loaded one at a time, as two might each hold the room that the other needs.
        """
        broken = [one for one in self._loaded() if self._groups.has_lost_member(one.build)]
        changed = self._retire(broken)
        self.residency.note_users(self._loaded(), self._groups)
        self.residency.gathering = set()
        for build in [build for build in self._demanded.values() if uses_of(build)]:
            if self._groups.why_unavailable(build):
                del self._demanded[build.id]
                changed = True
            elif not self.residency.gathering and self._is_due(build):
                changed |= self._gather(build)
        return changed

    def _gather(self, pipeline: BuildRecord) -> bool:
        """Demands a pipeline's models or, if they do not fit together, refuses the pipeline.

        An engine may take less than expected. So those that fit are loaded, and measured, before
        the next is found not to.
        """
        group = [*self._groups.members(pipeline), pipeline]
        ids = {one.id for one in group}
        absent = [one for one in group if one.id not in self._current]
        needs = [(self._expected_bytes(one), self._capacity.budgets_for(one)) for one in absent]
        misfit = first_misfit(needs, self._residents(self._wishes.kept | ids, eventually=True))
        is_loading = any(one.state == "loading" and one.build.id in ids for one in self._loaded())
        if misfit == 0 and not is_loading:
            sizes = {one.model: self._expected_bytes(one) for one in group}
            budget = max(needs[0][1].values())
            self._refuse(pipeline, self._capacity.why_no_room_together(sizes, budget))
            return True
        self.residency.gathering = ids
        demanded = [self.demand(member) for member in absent[:misfit]]
        return any(demanded)

    def _refuse(self, build: BuildRecord, why_no_room: str) -> None:
        del self._demanded[build.id]
        earlier = self._backoffs.get(build.id, _NONE)
        self._backoffs[build.id] = after_no_room(earlier, why_no_room, time.monotonic())

    def _is_due(self, build: BuildRecord) -> bool:
        return time.monotonic() >= self._backoffs.get(build.id, _NONE).retry_at

    def _may_start(self, build: BuildRecord) -> bool:
        """Tells whether its turn has come. Pipelines take none, as their examples need engines."""
        loading = [one.build for one in self.replicas if one.state == "loading"]
        has_turn = sum(one.backend != "python" for one in loading) < _LOADS_AT_ONCE
        return self._is_due(build) and (has_turn or build.backend == "python")

    def _try_start(self, build: BuildRecord) -> bool:
        size, budgets = self._expected_bytes(build), self._capacity.budgets_for(build)
        plan = choose_device(size, budgets, self._residents(self._wishes.kept, eventually=True))
        if plan is None:
            self._refuse(build, self._capacity.why_no_room(build, size))
            return True
        device, victims = plan
        if not all(map(self.residency.has_settled, victims)):
            return False
        if victims or device not in self._devices_with_room(build):
            return self._evict(victims)
        del self._demanded[build.id]
        self._start(build, device)
        return True

    def _follow_wishes(self, replicas: list[Replica]) -> bool:
        """Adds or retires replicas to reach the wanted number.

        Further replicas evict nothing. One leaves only when those that stay are ready.
        """
        build = self._wishes.records.get(replicas[0].build.id, replicas[0].build)
        wanted = self._wishes.replicas.get(build.id, 1)
        if any(replica.state != "ready" for replica in replicas):
            return False
        staying = [one for one in replicas if not one.runner.is_shared or self._may_share(build)]
        staying = [one for one in staying if not self._is_held_back(one, build)]
        if len(staying) >= wanted:
            return self._retire([one for one in replicas if one not in staying[:wanted]])
        if not (self._may_start(build) and (devices := self._devices_with_room(build))):
            return False
        counts = Counter(device_of(replica.runner.gpu) for replica in staying)
        self._start(build, min(devices, key=counts.__getitem__))
        return True

    def _is_held_back(self, replica: Replica, build: BuildRecord) -> bool:
        """Tells whether a replica runs requests one at a time, though its build may now batch."""
        signature = build.signature
        if not (awaits_proof(replica.build) and signature and signature.shares_runs):
            return False
        idle = time.time() - self.residency.last_used(replica)
        # Sequences would lose their states with the replica.
        return not signature.states or idle > self._setup.settings.sequence_idle_seconds

    def _start(self, build: BuildRecord, device: int) -> None:
        runner, budget = self._runner_to_join(build, [device]), self._capacity.budgets[device]
        size = self._capacity.expected_bytes(build, joins=runner is not None)
        if runner is None:
            gpu, is_shared = self._capacity.gpus[device], self._may_share(build)
            kind = PipelineProcess if build.backend == "python" else RunnerProcess
            runner = kind(self._setup, gpu, is_shared, self._ready, self._gone)
            self._runners[runner] = asyncio.create_task(self._attend(runner, budget))
        # By model, as a new version takes over the requests of the old one.
        on_cpu = {one.build.model for one in self._loaded() if not one.runner.gpu} | {build.model}
        config = replace(
            BackendConfig.of(self._setup.settings, gpu=runner.gpu is not None),
            cpu_models=len(on_cpu),
            gpu_run_bytes=self._capacity.run_memory_bytes(budget),
        )
        replica = runner.add(build, size, self._capacity.ladder_cap(budget), config)
        self._current.setdefault(build.id, []).append(replica)

    def _may_share(self, build: BuildRecord) -> bool:
        is_apart = build.model in self._wishes.isolated or build.id in self._suspects
        is_single = self._wishes.replicas.get(build.id, 1) == 1
        return is_single and not is_apart and self._capacity.suits_shared_runner(build)

    def _runner_to_join(self, build: BuildRecord, devices: Collection[int]) -> RunnerProcess | None:
        shared = (one for one in self._runners if one.takes_more and device_of(one.gpu) in devices)
        return next(shared, None) if self._may_share(build) else None

    def _expected_bytes(self, build: BuildRecord) -> int:
        runner = self._runner_to_join(build, self._capacity.budgets_for(build))
        return self._capacity.expected_bytes(build, joins=runner is not None)

    def _devices_with_room(self, build: BuildRecord) -> list[int]:
        """Lists the devices that have room, the emptiest first.

        An engine that is retiring still holds its memory.
        """
        free, size = self._capacity.budgets_for(build), self._expected_bytes(build)
        for replica in self.replicas:
            if (device := device_of(replica.runner.gpu)) in free:
                free[device] -= replica.memory_bytes
        return sorted((device for device in free if free[device] >= size), key=lambda d: -free[d])

    def _evict(self, victims: list[Replica]) -> bool:
        for replica in victims:
            build = replica.build
            log.info("Evicting %s version %d to make room", build.model, build.version)
        return self._retire(victims)

    def _retire(self, replicas: list[Replica]) -> bool:
        for replica in replicas:
            self._forget(replica)
            replica.runner.retire(replica)
        return bool(replicas)

    def _forget(self, replica: Replica) -> None:
        self._current[replica.build.id].remove(replica)
        if not self._current[replica.build.id]:
            del self._current[replica.build.id]

    def _ready(self, replica: Replica) -> None:
        build = replica.build
        log.info("Loaded %s version %d", build.model, build.version)
        self._capacity.record_loaded(build, replica.has_joined, replica.memory_bytes)
        self._writes.add_speed(build, replica.speed)
        if backoff := self._backoffs.get(build.id):
            self._backoffs[build.id] = replace(backoff, reason=None, unloadable=False)
        if replica.verification:
            self._writes.add_verification(build, replica.verification)
        self._on_change()

    def _gone(self, replica: Replica) -> None:
        if replica.state != "retiring":
            self._lose(replica, None)
        self._on_change()

    async def _attend(self, runner: RunnerProcess, budget: int) -> None:
        try:
            ending = await runner.live(self._capacity.run_memory_bytes(budget))
        finally:
            del self._runners[runner]
        lost = [replica for replica in runner.replicas.values() if replica.state != "retiring"]
        self.restarts += any(not replica.failure for replica in lost)
        self._setup.announce(ending)
        for replica in runner.replicas.values():
            # One that retires may crash as it is freed, but is also killed on purpose.
            if replica.address in ending.running and (replica in lost or ending.kind != "killed"):
                self._suspects.add(replica.build.id)
        for replica in lost:
            self._lose(replica, ending)
        self._on_change()

    def _lose(self, replica: Replica, ending: RunnerEnded | None) -> None:
        self._forget(replica)
        build, gpu, failure = replica.build, replica.runner.gpu, replica.failure
        self._backoffs[build.id] = backoff = self._back_off(replica, ending)
        log.warning("%s version %d is not serving. %s", build.model, build.version, backoff.reason)
        if not backoff.unloadable and build.id not in self._current:
            self._demanded[build.id] = build
        if failure and failure.shortage:
            return
        if failure and failure.damaged:
            self._writes.add_repair(build)
        elif backoff.unloadable and gpu and build.target and not build.target.device:
            # It was built with no GPU. One that is built on this GPU may do better.
            self._writes.add_rebuild(build, build.target.on(gpu))
        if replica.verification and not replica.ready_since:
            self._writes.add_verification(build, replica.verification)

    def _back_off(self, replica: Replica, ending: RunnerEnded | None) -> Backoff:
        earlier, now = self._backoffs.get(replica.build.id, _NONE), time.monotonic()
        if replica.failure and replica.failure.shortage and replica.runner.gpu:
            reason = replica.failure.shortage.describe(replica.runner.gpu)
            return after_no_room(earlier, f"{reason} It loads once there is room.", now)
        if replica.failure:
            return after_failed_load(earlier, replica.failure.reason, now)
        assert ending is not None
        reason, was_at_work = f"Its runner {ending.how}.", replica.address in ending.running
        if ending.running and ending.kind != "killed" and (replica.ready_since or not was_at_work):
            # A request or another engine did that, and to wait would punish everyone for it.
            return replace(earlier, reason=reason)
        served_for = time.time() - replica.ready_since if replica.ready_since else None
        return after_crash(earlier, reason, now, served_for)

    def _loaded(self) -> list[Replica]:
        return [replica for replicas in self._current.values() for replica in replicas]

    def _residents(
        self, kept: Collection[str], eventually: bool = False
    ) -> dict[int, list[Resident[Replica]]]:
        return self.residency.residents(self._current, kept, eventually)
