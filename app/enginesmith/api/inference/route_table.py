"""The routes that an API process follows, and its connections to the runners behind them."""

import asyncio
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from enginesmith.api.inference.endpoint import Endpoint
from enginesmith.api.inference.lending import Lender, LendingBudget
from enginesmith.api.inference.pipeline_client import PipelineClient
from enginesmith.api.inference.pipelines import PipelineEndpoint
from enginesmith.api.inference.replicas import ReplicaClient
from enginesmith.api.inference.runner_client import RunnerClient
from enginesmith.catalog.blob_store import BlobStore, checked_path
from enginesmith.catalog.records import Blob
from enginesmith.core.errors import Conflict, NotFound, unknown_model, unknown_version
from enginesmith.core.keys import visible
from enginesmith.core.signature import Signature
from enginesmith.core.targets import Device
from enginesmith.ipc.busy_poll import BusyPoll
from enginesmith.ipc.control_messages import RunnerEnded
from enginesmith.ipc.routes import ModelRoutes, Route
from enginesmith.ipc.shared_memory import Arena
from enginesmith.system.settings import Settings
from enginesmith.tasks.serving import ServedModel

AnyEndpoint = Endpoint | PipelineEndpoint


class RouteTable:
    def __init__(self, settings: Settings, arena: Arena, store: BlobStore) -> None:
        self._settings, self._arena, self._store = settings, arena, store
        self._loans = LendingBudget(settings.shared_memory_mb * 2**20)
        self._models: dict[str, ModelRoutes] = {}
        # By build, and by address.
        self.endpoints: dict[str, AnyEndpoint] = {}
        self._runners: dict[str, ReplicaClient] = {}
        self._changed = asyncio.Event()
        self.busy_poll = BusyPoll(settings.busy_poll_ms / 1000)

    @property
    def models(self) -> Mapping[str, ModelRoutes]:
        """Gives the models that the current request's key may see."""
        return visible(self._models)

    def routes_of(self, model: str) -> ModelRoutes:
        """Finds a model that the current request's key may see."""
        routes = visible(self._models).get(model)
        if routes is None:
            raise unknown_model(model)
        return routes

    def route(self, model: str, version: int | None, build: str | None = None) -> tuple[int, Route]:
        return route_among(self.routes_of(model), model, version, build)

    async def next_change(self) -> None:
        await self._changed.wait()

    def note_ending(self, ending: RunnerEnded) -> None:
        """Tells each connection to a runner that has ended why it did."""
        for address in self._runners.keys() & ending.addresses:
            self._runners[address].ending = ending

    async def apply(self, changes: dict[str, ModelRoutes | None]) -> None:
        """Puts the changes in force, once their new runners are connected."""
        merged = {name: routes for name, routes in (self._models | changes).items() if routes}
        ready = [
            (route.build, route.signature, route)
            for routes in merged.values()
            for _, route in routes.all_routes()
            if route.addresses and route.build and route.signature
        ]
        runners = {
            address: self._runners.get(address)
            or await self._connect(address, signature, route.device)
            for _, signature, route in ready
            for address in route.addresses
        }
        endpoints: dict[str, Any] = {}
        for build, signature, route in ready:
            known = self.endpoints.get(build)
            if known and known.signature.proof_revision != signature.proof_revision:
                known = None  # Its batching has been decided again.
            endpoints[build] = known or self._endpoint(signature, route)
            endpoints[build].replicas = [runners[address] for address in route.addresses]
        for address in self._runners.keys() - runners.keys():
            self._runners[address].close_when_answered()
        self._models, self.endpoints, self._runners = merged, endpoints, runners
        self._changed.set()
        self._changed = asyncio.Event()

    async def connect_unrouted(self, address: str, signature: Signature) -> PipelineEndpoint:
        """Connects to a pipeline that no route leads to yet."""
        endpoint = PipelineEndpoint(signature, self._settings)
        endpoint.replicas = [client := self._pipeline_client(address)]
        client.fail_runs_on_close()
        await client.open()
        return endpoint

    def _endpoint(self, signature: Signature, route: Route) -> AnyEndpoint:
        if signature.pipeline:
            return PipelineEndpoint(signature, self._settings)

        def fetch(digest: str, size: int) -> Path:
            return checked_path(self._store, Blob(digest, size))

        model = ServedModel(signature, route.device or "cpu", self._settings, fetch)
        return Endpoint(model, route.backend)

    async def _connect(
        self, address: str, signature: Signature, device: Device | None
    ) -> ReplicaClient:
        busy_poll = self.busy_poll if device == "gpu" else None
        client = (
            self._pipeline_client(address)
            if signature.pipeline
            else RunnerClient(address, signature.outputs, self._arena, self._settings, busy_poll)
        )
        await client.open()
        return client

    def _pipeline_client(self, address: str) -> PipelineClient:
        return PipelineClient(address, Lender(self._arena, self._loans), self._settings)


def route_among(
    routes: ModelRoutes, model: str, version: int | None, build: str | None
) -> tuple[int, Route]:
    """Finds the version that answers, if it has a build. That build may be unavailable."""
    if build is not None:
        return _route_to_build(model, routes, version, build)
    if version is None:
        version = routes.live_version or _in_place_of_live(model, routes)
    route = routes.versions.get(version)
    if route is None:
        raise unknown_version(model, version)
    if route.build is None:
        raise Conflict(f"Version {version} of '{model}' has no engine. {route.reason}", route.code)
    return version, route


def _route_to_build(
    model: str, routes: ModelRoutes, version: int | None, build: str
) -> tuple[int, Route]:
    found = routes.of_build(build)
    if found is None or version not in (None, found[0]):
        owner = f"Version {version} of '{model}'" if version else f"Model '{model}'"
        message = f"{owner} has no succeeded build '{build[:64]}'. GET /models/{model} lists them."
        raise NotFound(message, "unknown_build")
    return found


def _in_place_of_live(model: str, routes: ModelRoutes) -> int:
    """Finds the version that best tells why none is live."""
    ranked = [(bool(route.build), n) for n, route in routes.versions.items() if not route.staged]
    if not ranked:
        newest = max(routes.versions)
        raise Conflict(
            f"'{model}' has no live version, as version {newest} is staged. Name that version in "
            f"the request, or POST /models/{model}/versions/{newest}/promote.",
            "staged",
        )
    return max(ranked)[1]
