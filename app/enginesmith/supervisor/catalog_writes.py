"""Writes that this host owes the catalog, kept until they succeed."""

import asyncio
import hashlib
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial

import msgspec

from enginesmith.catalog import Catalog
from enginesmith.catalog.records import BuildRecord
from enginesmith.core.errors import NotFound, ServiceError
from enginesmith.core.findings import Verification
from enginesmith.core.speed import Speed
from enginesmith.core.targets import Target
from enginesmith.core.trials import Trial


class CatalogWrites:
    def __init__(self, catalog: Catalog) -> None:
        self._builds = catalog.builds
        self._releases = catalog.releases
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

    def add_failed_canary(self, name: str, canary: Trial, reason: str) -> None:
        end = partial(self._releases.end_failed_canary, name, canary, reason)
        self._owed[name, f"canary {canary.started_at}"] = end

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
        self._add(build, cause, partial(self._builds.repeat_once, build.id, target, cause))

    def _add(self, build: BuildRecord, cause: str, write: Callable[[], object]) -> None:
        if (build.id, cause) not in self._sent:
            self._owed[build.id, cause] = write
