"""Writes that this host owes the catalog, kept until they succeed."""

import asyncio
import hashlib
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial

import msgspec

from enginesmith.catalog.builds import Builds
from enginesmith.catalog.records import BuildOrder, BuildRecord
from enginesmith.core.errors import NotFound, ServiceError
from enginesmith.core.findings import Verification
from enginesmith.core.speed import Speed
from enginesmith.core.targets import Target


class CatalogWrites:
    def __init__(self, builds: Builds) -> None:
        self._builds = builds
        self._owed: dict[tuple[str, str], Callable[[], object]] = {}
        self._sent: set[tuple[str, str]] = set()

    def add_verification(self, build: BuildRecord, verification: Verification) -> None:
        record = partial(self._builds.record_verification, build.id, verification)
        self._add(build, "verification", record)

    def add_speed(self, build: BuildRecord, speed: Speed) -> None:
        self._add(build, "speed", partial(self._builds.record_speed, build.id, speed))

    def add_rebuild(self, build: BuildRecord, target: Target) -> None:
        """The same options for another target. All hosts together queue that once."""
        options = hashlib.sha256(msgspec.json.encode(build.options, order="sorted")).hexdigest()
        self._add_build(build, target, f"options {options[:16]}")

    def add_repair(self, build: BuildRecord) -> None:
        """Once a day at most, or hosts that do not share their blobs would build for ever."""
        target = build.target if build.target and build.target.device else None
        self._add_build(build, target, f"damaged {datetime.now(UTC).date()}")

    async def send(self) -> None:
        for key, write in list(self._owed.items()):
            try:
                await asyncio.to_thread(write)
            except NotFound:
                pass  # The version was deleted meanwhile.
            except ServiceError:
                return  # The database is away, or its queue is full.
            del self._owed[key]
            self._sent.add(key)

    def _add_build(self, build: BuildRecord, target: Target | None, cause: str) -> None:
        order = BuildOrder(build.options, target, staged=build.staged)
        add = partial(self._builds.add_once, build.model, build.version, order, cause)
        self._add(build, cause, add)

    def _add(self, build: BuildRecord, cause: str, write: Callable[[], object]) -> None:
        if (build.id, cause) not in self._sent:
            self._owed[build.id, cause] = write
