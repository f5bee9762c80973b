"""Keeps this host's runners in step with the catalog, and works out the routes."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace

from enginesmith.catalog import Catalog
from enginesmith.catalog.inventory import Inventory, ModelStock
from enginesmith.catalog.records import BuildRecord
from enginesmith.core.devices import serving_gpu_targets
from enginesmith.core.targets import Host
from enginesmith.ipc.control_messages import LoadedEngine
from enginesmith.ipc.routes import ModelRoutes
from enginesmith.supervisor.catalog_writes import CatalogWrites
from enginesmith.supervisor.rebuilds import foreign_engines
from enginesmith.supervisor.routing import is_staged, route_model, serving_build, standing_by
from enginesmith.supervisor.runner_pool import RunnerPool, Wishes
from enginesmith.supervisor.runner_process import RunnerSetup

# An engine that is not live stays loaded this long after its last request, for a quick rollback.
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
        self._writes = CatalogWrites(catalog)
        self._publish = publish
        self._gpu_targets = serving_gpu_targets(host, setup.settings.build_gpus, "tensorrt")
        self._stock: dict[str, ModelStock] | None = None
        self._engines: dict[str, BuildRecord] = {}
        # After a start, the live versions load unasked where they fit. The newest build is last.
        self._preload: list[BuildRecord] = []
        # Builds that serve no version, and are loaded as someone has named them.
        self._named: set[str] = set()
        self.unloaded_by_hand: set[str] = set()
        self._reading = asyncio.Lock()
        self._closed = False
        self.pool = RunnerPool(
            setup, host, self._writes, last_request, self._preload_next, self._serving_build
        )
        self.routes: dict[str, ModelRoutes] = {}

    async def refresh(self) -> None:
        """Raises DatabaseAway, and then goes on serving what it knew."""
        async with self._reading:
            await self._writes.send()
            stock = await asyncio.to_thread(self._inventory.read_if_changed)
            if stock is not None:
                self._take_stock(stock)

    def demand(self, build_id: str, evicts: bool = True) -> None:
        if build_id in self._engines and self._load(self._engines[build_id], evicts):
            self._reconcile()

    def end_canary(self, name: str, reason: str) -> None:
        """Ends a canary on this host at once, as the database may be away."""
        assert self._stock is not None
        if canary := self._stock[name].canary:
            self._writes.add_failed_canary(name, canary, reason)
            self._stock[name] = replace(self._stock[name], canary=None)
            self._reconcile()

    def unload(self, model: str, version: int | None) -> None:
        for build in self._engines.values():
            if build.model == model and version in (None, build.version):
                self.pool.retire(build.id)
                self.unloaded_by_hand.add(build.id)
        self._reconcile()

    def tick(self) -> None:
        """Makes the changes that only time brings: retries, and the end of lingering."""
        for replica in self.pool.replicas:
            is_idle = time.time() - self.pool.residency.last_used(replica) > LINGER_SECONDS
            if replica.state == "ready" and is_idle and not self._stays(replica.build):
                self.pool.retire(replica.build.id)
        self._preload_next()

    def _preload_next(self) -> None:
        """Reconciles, and starts on the next live version as soon as no other engine is loading."""
        while self._preload and not self.pool.is_loading:
            build = self._preload.pop()
            is_wanted = build.id in self._engines and build.id not in self.unloaded_by_hand
            if is_wanted and self.pool.has_room_for(build):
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

    def _serving_build(self, name: str, number: int) -> BuildRecord | None:
        model = (self._stock or {}).get(name)
        version = model and model.versions.get(number)
        return serving_build(version, self.pool.state_of) if version else None

    def _stays(self, build: BuildRecord) -> bool:
        if build.model not in (stock := self._stock or {}):
            return False
        if self.pool.residency.is_used_by_pipeline(build):
            return True
        routes = self.routes[build.model]
        return build.id in (routes.live_build, *standing_by(stock[build.model], routes))

    def _load(self, build: BuildRecord, evicts: bool) -> bool:
        if self.pool.state_of(build).state != "unloaded":
            return False
        if not evicts and not self.pool.has_room_for(build):
            return False
        self.unloaded_by_hand.discard(build.id)
        routes = self.routes.get(build.model)
        if build.staged or (routes and build.id in routes.spares):
            self._named.add(build.id)
        return self.pool.demand(build)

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
        """Routes every model and acts on it. Returns True if that changed an engine's state."""
        routes, needed, wishes = {}, set(), Wishes(records=self._engines)
        for name, model in (self._stock or {}).items():
            live = self.routes[name].live_version if name in self.routes else None
            routes[name], successors = route_model(model, self.pool.state_of, live)
            needed |= {build.id for build in successors}
            if model.isolated:
                wishes.isolated.add(name)
            if live_build := routes[name].live_build:
                wishes.replicas[live_build] = model.replicas
                if model.keep_loaded:
                    needed.add(live_build)
                # A canary must not take the place of the version that it is compared with.
                if model.keep_loaded or model.canary:
                    wishes.kept.add(live_build)
            if model.canary or model.shadow:
                self._named |= standing_by(model, routes[name])
        self.routes = routes
        routed = {route.build for model in routes.values() for route in model.versions.values()}
        self._named = {b for b in self._named - routed if self._is_resident(b)}
        self.pool.keep_only(needed | self._named | {build for build in routed if build})
        demanded = [self.pool.demand(self._engines[build]) for build in needed]
        return self.pool.advance(wishes) or any(demanded)

    def _is_resident(self, build_id: str) -> bool:
        build = self._engines.get(build_id)
        return build is not None and self.pool.state_of(build).state in ("loading", "ready")

    def _take_stock(self, stock: dict[str, ModelStock]) -> None:
        is_first, known, pins = self._stock is None, self._engines, self._pins()
        trials = self._trials()
        self._stock = stock
        self._engines = {
            build.id: build
            for model in stock.values()
            for version in model.versions.values()
            for build in version.engines
        }
        self.unloaded_by_hand &= self._engines.keys()
        self.pool.forget_all_but(self._engines)
        for build in () if is_first else self._engines.values():
            if build.id not in known:
                self._load(build, evicts=not is_staged(stock[build.model], build))
        self._reconcile()
        if is_first:
            live = [self._engines[r.live_build] for r in self.routes.values() if r.live_build]
            loadable = [build for build in live if self.pool.state_of(build).state == "unloaded"]
            self._preload = sorted(loadable, key=lambda build: build.number)
        else:
            for name, number, _ in self._pins() - pins:
                self.demand(self.routes[name].versions[number].build or "")
            for build_id, is_canary in self._trials() - trials:
                self.demand(build_id, evicts=is_canary)
        for build in foreign_engines(stock, self._gpu_targets):
            self._writes.add_rebuild(build, self._gpu_targets[0])

    def _pins(self) -> set[tuple[str, int, str | None]]:
        """Returns the pins of versions and of builds. What is newly pinned is loaded at once."""
        pins: set[tuple[str, int, str | None]] = set()
        for name, model in (self._stock or {}).items():
            if model.pinned_version:
                pins.add((name, model.pinned_version, None))
            pins |= {(name, n, v.active_build) for n, v in model.versions.items() if v.active_build}
        return pins

    def _trials(self) -> set[tuple[str, bool]]:
        """Returns the builds on trial, and whether each is a canary.

        These too are loaded at once.
        """
        return {
            (route.build, trial is routes.canary)
            for routes in self.routes.values()
            for trial in (routes.canary, routes.shadow)
            if trial and (route := routes.of_trial(trial)) and route.build
        }
