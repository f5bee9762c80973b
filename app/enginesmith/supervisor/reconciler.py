"""Keeps this host's runners in step with the catalog, and works out the routes."""

import asyncio
import time
from collections.abc import Callable

from enginesmith.catalog import Catalog
from enginesmith.catalog.inventory import Inventory, ModelStock
from enginesmith.catalog.records import BuildRecord
from enginesmith.core.placement import serving_gpu_targets
from enginesmith.core.targets import Host
from enginesmith.ipc.control_messages import LoadedEngine
from enginesmith.ipc.routes import ModelRoutes
from enginesmith.supervisor.catalog_writes import CatalogWrites
from enginesmith.supervisor.rebuilds import foreign_engines
from enginesmith.supervisor.routing import route_model
from enginesmith.supervisor.runner_pool import RunnerPool, Wishes
from enginesmith.supervisor.runner_process import RunnerSetup

# After a start, this many of the most recently built live versions load unasked.
PRELOADED = 8
# A version that is not live stays loaded this long after its last request, for a quick rollback.
LINGER_SECONDS = 60.0


class Reconciler:
    def __init__(
        self,
        setup: RunnerSetup,
        host: Host,
        catalog: Catalog,
        last_request: Callable[[BuildRecord], float],
        publish: Callable[[dict[str, ModelRoutes | None]], None],
    ) -> None:
        self._inventory = Inventory(catalog.database)
        self._writes = CatalogWrites(catalog.builds)
        self._publish = publish
        self._gpu_targets = serving_gpu_targets(host, setup.settings.build_gpus, "tensorrt")
        self._stock: dict[str, ModelStock] | None = None
        self._engines: dict[str, BuildRecord] = {}
        self._preload: list[BuildRecord] = []
        self._reading = asyncio.Lock()
        self._closed = False
        self.pool = RunnerPool(setup, host, self._writes, last_request, self._reconcile)
        self.routes: dict[str, ModelRoutes] = {}

    async def refresh(self) -> None:
        """Raises DatabaseAway, and then goes on serving what it knew."""
        async with self._reading:
            await self._writes.send()
            stock = await asyncio.to_thread(self._inventory.read_if_changed)
            if stock is not None:
                self._take_stock(stock)

    def demand(self, build_id: str) -> None:
        if build_id in self._engines and self.pool.demand(self._engines[build_id]):
            self._reconcile()

    def unload(self, model: str, version: int | None) -> None:
        for build in self._engines.values():
            if build.model == model and version in (None, build.version):
                self.pool.retire(build.id)
        self._reconcile()

    def tick(self) -> None:
        """What the mere passing of time changes: retries, lingering and preloading."""
        for replica in self.pool.replicas:
            routes = self.routes.get(replica.build.model)
            is_live = routes is not None and routes.live_version == replica.build.version
            is_idle = time.time() - self.pool.last_used(replica) > LINGER_SECONDS
            if replica.state == "ready" and is_idle and not is_live:
                self.pool.retire(replica.build.id)
        if self._preload and not self.pool.is_loading:
            build = self._preload.pop()
            if build.id in self._engines and self.pool.has_room_for(build):
                self.pool.demand(build)
        self._reconcile()

    def loaded_engines(self) -> list[LoadedEngine]:
        return [
            LoadedEngine(
                replica.build.model,
                replica.build.version,
                replica.build.id,
                replica.state,
                replica.runner.gpu.index if replica.runner.gpu else None,
                replica.memory_bytes,
                replica.runner.pid,
            )
            for replica in self.pool.replicas
        ]

    async def close(self, seconds: float) -> None:
        self._closed = True
        await self.pool.close(seconds)

    def _reconcile(self) -> None:
        before = self.routes
        while not self._closed and self._step():
            pass
        changes = {
            name: self.routes.get(name)
            for name in before.keys() | self.routes.keys()
            if before.get(name) != self.routes.get(name)
        }
        if changes:
            self._publish(changes)

    def _step(self) -> bool:
        """Route every model and act on it. True if that changed an engine's state."""
        routes, needed, wishes = {}, set(), Wishes()
        for name, model in (self._stock or {}).items():
            live = self.routes[name].live_version if name in self.routes else None
            routes[name], successors = route_model(model, self.pool.state_of, live)
            needed |= {build.id for build in successors}
            if model.isolated:
                wishes.isolated.add(name)
            if live_build := routes[name].live_build:
                wishes.replicas[live_build] = model.replicas
                if model.keep_loaded:
                    wishes.kept.add(live_build)
        self.routes = routes
        routed = {route.build for model in routes.values() for route in model.versions.values()}
        self.pool.keep_only(needed | {build for build in routed if build})
        demanded = [self.pool.demand(self._engines[build]) for build in (*wishes.kept, *needed)]
        return self.pool.advance(wishes) or any(demanded)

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
        for build in () if is_first else self._engines.values():
            if build.id not in known:
                self.pool.demand(build)
        self._reconcile()
        if is_first:
            live = [self._engines[r.live_build] for r in self.routes.values() if r.live_build]
            loadable = [build for build in live if self.pool.state_of(build).state == "unloaded"]
            self._preload = sorted(loadable, key=lambda build: build.number)[-PRELOADED:]
        else:
            for name, number, _ in self._pins() - pins:
                self.demand(self.routes[name].versions[number].build or "")
        for build in foreign_engines(stock, self._gpu_targets):
            self._writes.add_rebuild(build, self._gpu_targets[0])

    def _pins(self) -> set[tuple[str, int, str | None]]:
        """Of versions and of builds. What is newly pinned is loaded at once."""
        pins: set[tuple[str, int, str | None]] = set()
        for name, model in (self._stock or {}).items():
            if model.pinned_version:
                pins.add((name, model.pinned_version, None))
            pins |= {(name, n, v.active_build) for n, v in model.versions.items() if v.active_build}
        return pins
