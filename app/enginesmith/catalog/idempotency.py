"""Tells a repeated upload from another one under the same Idempotency-Key."""

import hashlib
from dataclasses import dataclass, fields

from sqlalchemy import ColumnElement, Connection, select

from enginesmith.catalog.records import BuildOrder, BuildRecord, Upload
from enginesmith.catalog.tables import as_record, builds, versions
from enginesmith.core.errors import InvalidInput
from enginesmith.core.keys import CALLER
from enginesmith.options.build import FILE_OPTIONS, BuildOptions
from enginesmith.options.version import VersionOptions


@dataclass(frozen=True)
class UploadKey:
    text: str
    # As the form had it. Hosts settle "auto" in different ways, and a repeat may reach any.
    stated_backend: str = "auto"

    @property
    def digest(self) -> str:
        return key_digest(self.text)


@dataclass(frozen=True)
class FirstUpload:
    build: BuildRecord
    upload: Upload
    # None if the release that took the upload did not record it.
    stated_backend: str | None
    # A promotion does not change it.
    stated_stage: bool
    tags: dict[str, str]

    def require_route(self, refit_of: str | None) -> None:
        if refit_of != (self.build.model if self.build.refit else None):
            raise self._reused("route")

    def require_same(
        self, name: str, upload: Upload, order: BuildOrder, key: UploadKey, asked: VersionOptions
    ) -> None:
        self.require_route(name if order.refit else None)
        differs = {
            "stage": order.staged != self.stated_stage,
            "tags": asked.tags != self.tags,
            "version": asked.version not in (None, self.build.version),
        }
        parts = self.differences(name, upload, order, key.stated_backend)
        if parts := parts + [part for part in differs if differs[part]]:
            raise self._reused(" and ".join(f"'{part}'" for part in parts))

    def differences(self, name: str, upload: Upload, order: BuildOrder, backend: str) -> list[str]:
        """Names the parts in which a request differs from the first.

        `backend` is as the form had it.
        """
        first = self.upload
        differs = {
            "name": name != self.build.model,
            "file": upload.model != first.model,
            "data": upload.data != first.data,
            "uses": upload.uses != first.uses,
            **{name: upload.files.get(name) != first.files.get(name) for name in FILE_OPTIONS},
        }
        if not order.refit:  # A refit states no options.
            for option in (field.name for field in fields(BuildOptions)):
                ours, theirs = getattr(order.options, option), getattr(self.build.options, option)
                differs[option] = ours != theirs
            backends = (self.stated_backend or "auto", self.build.options.backend)
            differs["backend"] = backend not in backends
        return [part for part in differs if differs[part]]

    def _reused(self, difference: str) -> InvalidInput:
        return InvalidInput(
            f"This Idempotency-Key made version {self.build.version} of '{self.build.model}', and "
            f"this request differs in its {difference}. Nothing was stored. Use a new key.",
            "idempotency_key_reused",
        )


def key_digest(text: str) -> str:
    """Hashes a key with the caller's model patterns, so that no team's keys tell of another's."""
    patterns = sorted(CALLER.get().models or ())
    return hashlib.sha256("\n".join([*patterns, text]).encode()).hexdigest()


def find_first(connection: Connection, key: UploadKey) -> FirstUpload | None:
    return _first_where(connection, versions.c.idempotency_key == key.digest)


def find_newest(connection: Connection, name: str) -> FirstUpload | None:
    return _first_where(connection, versions.c.model == name)


def _first_where(connection: Connection, condition: ColumnElement[bool]) -> FirstUpload | None:
    version = versions.c
    query = (
        select(builds, version.upload, version.stated_backend, version.stated_stage, version.tags)
        .join_from(builds, versions)
        .where(condition)
        .order_by(version.version.desc(), builds.c.number)
        .limit(1)
    )
    if row := connection.execute(query).first():
        stated = (row.stated_backend, bool(row.stated_stage), row.tags or {})
        return FirstUpload(as_record(BuildRecord, row), row.upload, *stated)
    return None
