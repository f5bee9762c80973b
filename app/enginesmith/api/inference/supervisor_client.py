"""Asks the supervisor for loads and its status, and follows the routes and keys that it sends."""

import asyncio
import itertools
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress

from enginesmith.api.counts import Counts
from enginesmith.api.inference.route_table import AnyEndpoint, RouteTable
from enginesmith.core.errors import Unavailable
from enginesmith.core.findings import Verification
from enginesmith.core.fixes import joined
from enginesmith.core.keys import CALLER, Key, visible
from enginesmith.core.trials import Trial
from enginesmith.ipc.channel import Channel
from enginesmith.ipc.control_messages import (
    ApiTask,
    Demand,
    Done,
    Examine,
    Examined,
    HostStatus,
    Inspect,
    ListRequests,
    Ping,
    Question,
    Refresh,
    RouteChanges,
    RunnerEnded,
    ToApi,
    Unload,
)
from enginesmith.ipc.recent_requests import NotedRequest
from enginesmith.ipc.routes import ModelRoutes, Route

_ANSWER_SECONDS = 30.0


class SupervisorClient:
    def __init__(
        self, task: ApiTask, routes: RouteTable, keys: dict[str, Key], counts: Counts
    ) -> None:
        """It keeps `routes` and `keys` up to date, and hands over `counts` when asked."""
        self._task, self._routes, self._keys, self._counts = task, routes, keys, counts
        self._inbox: asyncio.Queue[ToApi] = asyncio.Queue()
        self._channel = Channel(ToApi, self._inbox.put_nowait)
        self._questions = itertools.count()
        self._answers: dict[int, asyncio.Future[Done]] = {}
        # The builds on trial that were asked for since the routes last changed.
        self._demanded: set[str] = set()
        self._examinations: set[asyncio.Task[None]] = set()

    async def open(
        self, examine: Callable[[Examine], Awaitable[Verification]]
    ) -> "asyncio.Task[None]":
        """Returns once the first routes are in force, with the task that follows later ones.

        `examine` runs a pipeline's examples when the supervisor asks.
        """
        self._examine = examine
        await self._channel.open(socket.socket(fileno=self._task.control_fd))
        await self._handle(await self._inbox.get())
        return asyncio.create_task(self._follow())

    def route_to_trial(self, routes: ModelRoutes, trial: Trial) -> Route | None:
        """Gives a trial's route once its engine is ready, as no request should wait for that."""
        route = routes.of_trial(trial)
        if route is None or route.build is None:
            return None
        if route.state == "unloaded" and route.build not in self._demanded:
            self._demanded.add(route.build)
            self._channel.send(Demand(route.build, evicts=trial is routes.canary))
        return route if route.state == "ready" else None

    async def wait_until_ready(
        self, model: str, version: int | None, build: str | None = None
    ) -> tuple[int, Route, AnyEndpoint]:
        """Loads the engine if need be. The caller sets the deadline."""
        while True:
            number, route = self._routes.route(model, version, build)
            endpoint = self._routes.endpoints.get(route.build or "")
            if endpoint and endpoint.is_open:
                return number, route, endpoint
            if route.state == "unavailable":
                message = f"Version {number} of '{model}' cannot be served."
                raise Unavailable(joined(message, route.reason), "cannot_run_here")
            if route.state == "unloaded" and route.build:
                self._channel.send(Demand(route.build))
            await self._routes.next_change()

    def suggest_load(self, build: str) -> None:
        self._channel.send(Demand(build, insists=False))

    async def settle(self, model: str, build: str | None = None) -> None:
        """Waits until a change to the catalog holds in every API process, and until that build,
        or every one of the model, has finished loading."""
        await self.refresh()

        def is_loading() -> bool:
            loading = routes.loading if (routes := self._routes.models.get(model)) else []
            return build in loading if build else bool(loading)

        if is_loading():
            with suppress(TimeoutError):
                async with asyncio.timeout(self._task.settings.load_timeout_seconds):
                    while is_loading():
                        await self._routes.next_change()
            await self.refresh()

    async def refresh(self, save_traffic: bool = False) -> None:
        await self._ask(lambda number: Refresh(number, save_traffic))

    async def unload(self, model: str, version: int | None) -> None:
        await self._ask(lambda number: Unload(number, model, version))

    async def status(self) -> HostStatus:
        """Gives the host's status, with the current counts of every API process."""
        status = (await self._ask(Inspect)).status
        assert status is not None
        caller = CALLER.get()
        status.engines = [engine for engine in status.engines if caller.sees(engine.model)]
        status.usage = dict(visible(status.usage))
        return status

    async def recent_requests(self, model: str) -> list[NotedRequest]:
        """Lists a model's latest slow and failed requests, of every API process."""
        return (await self._ask(lambda number: ListRequests(number, model))).requests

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

    async def _report_on(self, order: Examine) -> None:
        verdict = Verification(None, reason="Its examples could not be run. The log tells why.")
        try:
            verdict = await self._examine(order)
        finally:
            self._channel.send(Examined(order.address, verdict))

    async def _handle(self, message: ToApi) -> None:
        if isinstance(message, RouteChanges):
            if message.keys is not None:
                self._keys.clear()
                self._keys.update({key.digest: key for key in message.keys if key.digest})
            await self._routes.apply(message.models)
            self._demanded.clear()
        elif isinstance(message, RunnerEnded):
            self._routes.note_ending(message)
        elif isinstance(message, Examine):
            self._examinations.add(task := asyncio.create_task(self._report_on(message)))
            task.add_done_callback(self._examinations.discard)
        elif isinstance(message, Ping):
            self._channel.send(self._counts.take(message))
        elif (answer := self._answers.get(message.id)) and not answer.done():
            answer.set_result(message)
