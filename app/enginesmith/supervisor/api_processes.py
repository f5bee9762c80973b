"""The supervisor's side of its API processes: routes go out, counts come in."""

import asyncio
import itertools
from collections import Counter, defaultdict
from typing import Any

from enginesmith.catalog.records import BuildRecord
from enginesmith.core.findings import Verification
from enginesmith.core.keys import Key
from enginesmith.core.traffic import Seen, merge
from enginesmith.ipc.channel import Channel
from enginesmith.ipc.control_messages import (
    Examine,
    Examined,
    Ping,
    Pong,
    RouteChanges,
    RunnerEnded,
)
from enginesmith.ipc.recent_requests import RecentRequests
from enginesmith.ipc.routes import ModelRoutes
from enginesmith.ipc.usage import Usage

_PONG_SECONDS = 2.0
_START_POLL_SECONDS = 0.1


class ApiProcesses:
    def __init__(self) -> None:
        self._pings = itertools.count()
        self._awaited: dict[int, tuple[Channel, asyncio.Future[bool]]] = {}
        self._traffic: dict[str, list[Seen]] = {}
        self._keys: list[Key] = []
        # By the pipeline's address.
        self._verdicts: dict[str, asyncio.Future[Verification]] = {}
        self.channels: set[Channel] = set()
        self.usage: dict[str, dict[int, Usage]] = defaultdict(lambda: defaultdict(Usage))
        self.replies: Counter[int] = Counter()
        self.recent = RecentRequests()

    def add(self, channel: Channel, routes: dict[str, ModelRoutes]) -> None:
        self.channels.add(channel)
        channel.closed.add_done_callback(lambda _: self._drop(channel))
        channel.send(RouteChanges(dict(routes), self._keys))

    def publish(self, changes: dict[str, ModelRoutes | None]) -> None:
        for channel in self.channels:
            channel.send(RouteChanges(changes))
        for name, routes in changes.items():
            if routes is None:
                self.usage.pop(name, None)
                self._traffic.pop(name, None)
                self.recent.forget(name)

    def publish_keys(self, keys: list[Key]) -> None:
        if keys != self._keys:
            self._keys = keys
            for channel in self.channels:
                channel.send(RouteChanges({}, keys))

    def announce(self, ending: RunnerEnded) -> None:
        for channel in self.channels:
            channel.send(ending)

    async def examine(self, order: Examine) -> Verification:
        """Has an API process run a pipeline's examples. It waits for one, or for the next."""
        verdict = self._verdicts[order.address] = asyncio.Future[Verification]()
        try:
            while not verdict.done():
                if channel := next(iter(self.channels), None):
                    channel.send(order)
                    endings: list[asyncio.Future[Any]] = [verdict, channel.closed]
                    await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
                else:
                    await asyncio.sleep(_START_POLL_SECONDS)
            return verdict.result()
        finally:
            del self._verdicts[order.address]

    def take_verdict(self, examined: Examined) -> None:
        if verdict := self._verdicts.get(examined.address):
            verdict.set_result(examined.verification)

    async def synchronize(self, seconds: float = _PONG_SECONDS) -> bool:
        """Waits until every API process has the routes, and has handed over its counts."""
        loop = asyncio.get_running_loop()
        awaited = {next(self._pings): (channel, loop.create_future()) for channel in self.channels}
        self._awaited |= awaited
        for ping, (channel, _) in awaited.items():
            channel.send(Ping(ping))
        pongs = [pong for _, pong in awaited.values()]
        try:
            if pongs:
                await asyncio.wait(pongs, timeout=seconds)
            return all(pong.done() and pong.result() for pong in pongs)
        finally:
            for ping in awaited:
                self._awaited.pop(ping, None)

    def take_pong(self, pong: Pong) -> None:
        for name, versions in pong.usage.items():
            for version, usage in versions.items():
                self.usage[name][version].add(usage)
        self.return_traffic(pong.traffic)
        self.replies.update(pong.replies)
        for request in pong.requests:
            self.recent.add(request)
        if pong.id in self._awaited:
            self._awaited.pop(pong.id)[1].set_result(True)

    def take_traffic(self) -> dict[str, list[Seen]]:
        traffic, self._traffic = self._traffic, {}
        return traffic

    def return_traffic(self, traffic: dict[str, list[Seen]]) -> None:
        for name, histogram in traffic.items():
            self._traffic[name] = merge(self._traffic.get(name, ()), histogram)

    def last_request(self, build: BuildRecord) -> float:
        usage = self.usage.get(build.model, {}).get(build.version)
        return usage.last_used.get(build.id, 0.0) if usage else 0.0

    def _drop(self, channel: Channel) -> None:
        self.channels.discard(channel)
        for ping in [ping for ping, (asked, _) in self._awaited.items() if asked is channel]:
            self._awaited.pop(ping)[1].set_result(False)
