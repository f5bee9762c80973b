"""An API process's view of its host: the routes, the runners behind them, and the supervisor."""

import asyncio
import itertools
import socket
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from enginesmith.api.budget import MemoryBudget
from enginesmith.api.inference.busy_poll import BusyPoll
from enginesmith.api.inference.endpoint import Endpoint
from enginesmith.api.inference.runner_client import RunnerClient
from enginesmith.api.inference.sequence_guard import SequenceGuard
from enginesmith.api.inference.shadows import Shadows
from enginesmith.catalog.blob_store import BlobStore, checked_path
from enginesmith.catalog.records import Blob
from enginesmith.core.errors import (
    Conflict,
    NotFound,
    Unavailable,
    unknown_model,
    unknown_version,
)
from enginesmith.core.fixes import joined
from enginesmith.core.keys import CALLER, Key, visible
from enginesmith.core.signature import Signature
from enginesmith.core.traffic import MAX_SHAPES, Seen, Shapes
from enginesmith.core.trials import Trial
from enginesmith.ipc.channel import Channel
from enginesmith.ipc.control_messages import (
    ApiTask,
    Demand,
    Done,
    HostStatus,
    Inspect,
    Ping,
    Pong,
    Question,
    Refresh,
    RouteChanges,
    RunnerEnded,
    ToApi,
    Unload,
)
from enginesmith.ipc.routes import ModelRoutes, Route
from enginesmith.ipc.shared_memory import Arena
from enginesmith.ipc.tickets import Tickets
from enginesmith.ipc.usage import Usage
from enginesmith.tasks.serving import ServedModel

_ANSWER_SECONDS = 30.0


class SupervisorClient:
    def __init__(self, task: ApiTask, store: BlobStore) -> None:
        self._task = task
        self._store = store
        self.settings = task.settings
        size = task.settings.shared_memory_mb * 2**20
        self.arena = Arena(task.shared_memory_fd, task.index * size, size)
        self.request_budget = MemoryBudget(task.settings.max_queue_bytes, "request data")
        self.reply_budget = MemoryBudget(task.settings.max_queue_bytes, "unread replies")
        self._models: dict[str, ModelRoutes] = {}
        # The named ones, by digest.
        self.keys: dict[str, Key] = {}
        # By build, and by address.
        self.endpoints: dict[str, Endpoint] = {}
        self._runners: dict[str, RunnerClient] = {}
        self.usage: dict[str, dict[int, Usage]] = defaultdict(lambda: defaultdict(Usage))
        self.replies: Counter[int] = Counter()
        self.shadows = Shadows()
        self.sequences = SequenceGuard(Tickets(task.tickets_fd))
        # After SIGTERM. A request that could wait for long should then answer with what it has.
        self.draining = False
        self._traffic: dict[str, dict[Shapes, Seen]] = defaultdict(dict)
        self._inbox: asyncio.Queue[ToApi] = asyncio.Queue()
        self._channel = Channel(ToApi, self._inbox.put_nowait)
        self._questions = itertools.count()
        self._answers: dict[int, asyncio.Future[Done]] = {}
        self._changed = asyncio.Event()
        # The builds on trial that were asked for since the routes last changed.
        self._demanded: set[str] = set()
        self._busy_poll = BusyPoll(task.settings.busy_poll_ms / 1000)

    @property
    def models(self) -> Mapping[str, ModelRoutes]:
        """Those that the current request's key may see."""
        return visible(self._models)

    async def open(self) -> "asyncio.Task[None]":
        """Returns once the first routes are in force, with the task that follows later ones."""
        await self._channel.open(socket.socket(fileno=self._task.control_fd))
        await self._handle(await self._inbox.get())
        return asyncio.create_task(self._follow())

    def routes_of(self, model: str) -> ModelRoutes:
        """Finds a model that the current request's key may see."""
        routes = visible(self._models).get(model)
        if routes is None:
            raise unknown_model(model)
        return routes

    def route(self, model: str, version: int | None, build: str | None = None) -> tuple[int, Route]:
        return route_among(self.routes_of(model), model, version, build)

    def route_to_trial(self, routes: ModelRoutes, trial: Trial) -> Route | None:
        """None until its engine is ready, as no request should wait for that."""
        route = routes.of_trial(trial)
        if route is None or route.build is None:
            return None
        if route.state == "unloaded" and route.build not in self._demanded:
            self._demanded.add(route.build)
            self._channel.send(Demand(route.build, evicts=trial is routes.canary))
        return route if route.state == "ready" else None

    async def wait_until_ready(
        self, model: str, version: int | None, build: str | None = None
    ) -> tuple[int, Route, Endpoint]:
        """Loads the engine if need be. The caller sets the deadline."""
        while True:
            number, route = self.route(model, version, build)
            endpoint = self.endpoints.get(route.build or "")
            if endpoint and endpoint.is_open:
                return number, route, endpoint
            if route.state == "unavailable":
                message = f"Version {number} of '{model}' cannot be served."
                raise Unavailable(joined(message, route.reason), "cannot_run_here")
            if route.state == "unloaded" and route.build:
                self._channel.send(Demand(route.build))
            await self._changed.wait()

    def suggest_load(self, build: str) -> None:
        self._channel.send(Demand(build, insists=False))

    async def settle(self, model: str, build: str | None = None) -> None:
        """After a change to the catalog: wait until it holds in every API process, and until
        that build, or every one of the model, has finished loading."""
        await self.refresh()

        def is_loading() -> bool:
            loading = self.models[model].loading if model in self.models else []
            return build in loading if build else bool(loading)

        if is_loading():
            with suppress(TimeoutError):
                async with asyncio.timeout(self._task.settings.load_timeout_seconds):
                    while is_loading():
                        await self._changed.wait()
            await self.refresh()

    async def refresh(self, save_traffic: bool = False) -> None:
        await self._ask(lambda number: Refresh(number, save_traffic))

    async def unload(self, model: str, version: int | None) -> None:
        await self._ask(lambda number: Unload(number, model, version))

    async def status(self) -> HostStatus:
        """Counts are current, and cover every API process."""
        status = (await self._ask(Inspect)).status
        assert status is not None
        caller = CALLER.get()
        status.engines = [engine for engine in status.engines if caller.sees(engine.model)]
        status.usage = dict(visible(status.usage))
        return status

    def seen(self, model: str, shapes: Shapes) -> Seen:
        histogram = self._traffic[model]
        if (seen := histogram.get(shapes)) is None:
            seen = Seen(shapes)
            if len(histogram) < MAX_SHAPES:
                histogram[shapes] = seen
        return seen

    async def _ask(self, question: Callable[[int], Question]) -> Done:
        number = next(self._questions)
        self._answers[number] = asyncio.get_running_loop().create_future()
        self._channel.send(question(number))
        try:
            return await asyncio.wait_for(self._answers[number], _ANSWER_SECONDS)
        except TimeoutError:
            raise Unavailable("The service's supervisor does not answer. Try again.") from None
        finally:
            del self._answers[number]

    async def _follow(self) -> None:
        while True:
            await self._handle(await self._inbox.get())

    async def _handle(self, message: ToApi) -> None:
        if isinstance(message, RouteChanges):
            if message.keys is not None:
                self.keys = {key.digest: key for key in message.keys if key.digest}
            await self._apply(message.models)
        elif isinstance(message, RunnerEnded):
            for address in self._runners.keys() & message.addresses:
                self._runners[address].ending = message
        elif isinstance(message, Ping):
            traffic = {model: list(seen.values()) for model, seen in self._traffic.items()}
            self._channel.send(Pong(message.id, self.usage, traffic, dict(self.replies)))
            for counts in (self.usage, self._traffic, self.replies):
                counts.clear()
        elif (answer := self._answers.get(message.id)) and not answer.done():
            answer.set_result(message)

    async def _apply(self, changes: dict[str, ModelRoutes | None]) -> None:
        """New runners are connected before any route points at them."""
        merged = {name: routes for name, routes in (self._models | changes).items() if routes}
        ready = [
            (route.build, route.signature, route)
            for routes in merged.values()
            for _, route in routes.all_routes()
            if route.addresses and route.build and route.signature
        ]
        runners = {
            address: self._runners.get(address) or await self._connect(address, signature, route)
            for _, signature, route in ready
            for address in route.addresses
        }
        endpoints = {}
        for build, signature, route in ready:
            known = self.endpoints.get(build)
            if known and known.signature.proof_revision != signature.proof_revision:
                known = None  # Its batching has been decided again.
            endpoints[build] = known or self._endpoint(signature, route)
            endpoints[build].replicas = [runners[address] for address in route.addresses]
        for address in self._runners.keys() - runners.keys():
            self._runners[address].close_when_answered()
        self._models, self.endpoints, self._runners = merged, endpoints, runners
        self._demanded.clear()
        self._changed.set()
        self._changed = asyncio.Event()

    def _endpoint(self, signature: Signature, route: Route) -> Endpoint:
        def fetch(digest: str, size: int) -> Path:
            return checked_path(self._store, Blob(digest, size))

        model = ServedModel(signature, route.device or "cpu", self.settings, fetch)
        return Endpoint(model, route.backend)

    async def _connect(self, address: str, signature: Signature, route: Route) -> RunnerClient:
        busy_poll = self._busy_poll if route.device == "gpu" else None
        runner = RunnerClient(
            address, signature.outputs, self.arena, self._task.settings, busy_poll
        )
        await runner.open()
        return runner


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
    """The version that best tells why none is live."""
    ranked = [(bool(route.build), n) for n, route in routes.versions.items() if not route.staged]
    if not ranked:
        newest = max(routes.versions)
        raise Conflict(
            f"'{model}' has no live version, as version {newest} is staged. Name that version in "
            f"the request, or POST /models/{model}/versions/{newest}/promote.",
            "staged",
        )
    return max(ranked)[1]
