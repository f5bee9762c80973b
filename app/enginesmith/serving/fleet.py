"""Keeps this host's runners in step with the catalog, and works out the routes."""

import asyncio
import time
from collections.abc import Callable, Iterator
from functools import partial

from enginesmith.catalog import Catalog
from enginesmith.catalog.inventory import Inventory, ModelStock, awaits_verification
from enginesmith.catalog.records import Build, BuildOrder
from enginesmith.errors import NotFound, ServiceError
from enginesmith.placement import serving_runtimes
from enginesmith.serving.control_messages import LoadedEngine
from enginesmith.serving.pool import RunnerPool
from enginesmith.serving.routes import ModelRoutes, route_model
from enginesmith.serving.runner_process import RunnerSetup
from enginesmith.targets import Host, Target

# After a start, this many of the most recently built live versions load unasked.
PRELOADED = 8
# A version that is not live stays loaded this long after its last request, for a quick rollback.
LINGER_SECONDS = 60.0


class Fleet:
    def __init__(
        self,
        setup: RunnerSetup,
        host: Host,
        catalog: Catalog,
        last_used: Callable[[Build], float],
        publish: Callable[[dict[str, ModelRoutes | None]], None],
    ) -> None:
        self._catalog = catalog
        self._inventory = Inventory(catalog.database)
        self._last_used = last_used
        self._publish = publish
        self._gpu_targets = list(
            dict.fromkeys(
                r.target for r in serving_runtimes(host, setup.settings.build_gpus) if r.gpu
            )
        )
        self._stock: dict[str, ModelStock] | None = None
        self._engines: dict[str, Build] = {}
        self._preload: list[Build] = []
        # Writes that this host owes the catalog, kept until they succeed.
        self._owed: dict[tuple[str, str], Callable[[], object]] = {}
        self._settled: set[tuple[str, str]] = set()
        self._reading = asyncio.Lock()
        self.pool = RunnerPool(setup, host, self.reconcile)
        self.routes: dict[str, ModelRoutes] = {}

    async def refresh(self) -> None:
        """Raises DatabaseAway, and then goes on serving what it knew."""
        async with self._reading:
            await self._pay_debts()
            stock = await asyncio.to_thread(self._inventory.read_if_changed)
            if stock is not None:
                self._take_stock(stock)

    def demand(self, build_id: str) -> None:
        if build_id in self._engines and self.pool.demand(self._engines[build_id]):
            self.reconcile()

    def unload(self, model: str, version: int | None) -> None:
        for build in self._engines.values():
            if build.model == model and version in (None, build.version):
                self.pool.retire(build.id)
        self.reconcile()

    def tick(self) -> None:
        """What the mere passing of time changes: retries, lingering and preloading."""
        for runner in self.pool.runners:
            build, routes = runner.build, self.routes.get(runner.build.model)
            idle = time.time() - max(runner.ready_since or time.time(), self._last_used(build))
            if routes and routes.live_version != build.version and idle > LINGER_SECONDS:
                self.pool.retire(build.id)
        if self._preload and not self.pool.is_loading:
            build = self._preload.pop()
            if build.id in self._engines and self.pool.has_room_for(build):
                self.pool.demand(build)
        self.reconcile()

    def reconcile(self) -> None:
        self._note_debts()
        before, changed = self.routes, True
        while changed:
            wanted: set[str | None] = set()
            routes, kept, changed = {}, set(), False
            for name, model in (self._stock or {}).items():
                live = self.routes[name].live_version if name in self.routes else None
                routes[name], successors = route_model(model, self.pool.state_of, live)
                needed = [build.id for build in successors]
                if model.keep_loaded and (live_build := _live_build(routes[name])):
                    needed.append(live_build)
                    kept.add(live_build)
                for build in needed:
                    changed |= self.pool.demand(self._engines[build])
                wanted |= {*needed, *(route.build for route in routes[name].versions.values())}
            self.routes = routes
            self.pool.keep_only({build for build in wanted if build})
            changed |= self.pool.advance(self._last_used, kept)
        changes = {
            name: self.routes.get(name)
            for name in before.keys() | self.routes.keys()
            if before.get(name) != self.routes.get(name)
        }
        if changes:
            self._publish(changes)

    def loaded_engines(self) -> list[LoadedEngine]:
        return [
            LoadedEngine(
                runner.build.model,
                runner.build.version,
                runner.build.id,
                runner.state,
                runner.gpu.index if runner.gpu else None,
                runner.memory_bytes,
                runner.pid,
            )
            for runner in self.pool.runners
        ]

    async def close(self, seconds: float) -> None:
        self._stock = {}
        await self.pool.close(seconds)

    def _take_stock(self, stock: dict[str, ModelStock]) -> None:
        is_first, known, pins = self._stock is None, self._engines, self._pins()
        self._stock = stock
        self._engines = {
            build.id: build
            for model in stock.values()
            for version in model.versions.values()
            for build in version.engines
        }
        self.pool.forget_all_but(self._engines)
        if not is_first:
            for build in self._engines.values():
                if build.id not in known:
                    self.pool.demand(build)
        self.reconcile()
        live = {name: _live_build(routes) for name, routes in self.routes.items()}
        if is_first:
            engines = [self._engines[build] for build in live.values() if build]
            self._preload = sorted(engines, key=lambda build: build.number)[-PRELOADED:]
        else:
            for name, version in self._pins() - pins:
                self.demand(self.routes[name].versions[version].build or "")
        for build, target in self._unloadable_here():
            self._owe_rebuild(build, target, "target")

    def _pins(self) -> set[tuple[str, int]]:
        models = (self._stock or {}).items()
        return {(name, model.pinned_version) for name, model in models if model.pinned_version}

    def _unloadable_here(self) -> Iterator[tuple[Build, Target]]:
        """Versions built only for another TensorRT or GPU, as after an upgrade. Newest first."""
        for model in (self._stock or {}).values() if self._gpu_targets else ():
            for _, version in sorted(model.versions.items(), reverse=True):
                if version.engines and not any(
                    build.backend == "onnxruntime" or (build.target and target.runs(build.target))
                    for build in version.engines
                    for target in self._gpu_targets
                ):
                    yield version.engines[0], self._gpu_targets[0]

    def _note_debts(self) -> None:
        while self.pool.damaged:
            build = self.pool.damaged.pop()
            is_for_gpu = build.target and build.target.device
            self._owe_rebuild(build, build.target if is_for_gpu else None, "damage")
        while self.pool.verified:
            build_id, verification = self.pool.verified.pop()
            if build_id in self._engines and awaits_verification(self._engines[build_id]):
                record = partial(self._catalog.builds.record_verification, build_id, verification)
                self._owed[build_id, "verification"] = record

    def _owe_rebuild(self, build: Build, target: Target | None, cause: str) -> None:
        if (build.id, cause) not in self._settled:
            order = BuildOrder(build.options, target)
            add = partial(self._catalog.builds.add_once, build.model, build.version, order, cause)
            self._owed[build.id, cause] = add

    async def _pay_debts(self) -> None:
        for key, write in list(self._owed.items()):
            try:
                await asyncio.to_thread(write)
            except NotFound:
                pass  # The version was deleted meanwhile.
            except ServiceError:
                return  # The database is away, or its queue is full.
            del self._owed[key]
            self._settled.add(key)


def _live_build(routes: ModelRoutes) -> str | None:
    return routes.versions[routes.live_version].build if routes.live_version else None
