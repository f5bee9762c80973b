"""The schema. A change here needs a migration, which `alembic check` enforces."""

from dataclasses import fields
from datetime import UTC, datetime
from typing import Any, TypeVar

import msgspec
from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    DateTime,
    Dialect,
    Double,
    ForeignKey,
    ForeignKeyConstraint,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Row,
    String,
    Table,
    Text,
    TypeDecorator,
    false,
)

from enginesmith.catalog.records import Artifacts, Blob, RefitOrigin, Upload
from enginesmith.core.findings import FindingReply, Verification
from enginesmith.core.signature import Signature
from enginesmith.core.speed import PrecisionCandidate, Speed
from enginesmith.core.targets import Target
from enginesmith.core.traffic import Seen
from enginesmith.core.trials import FailedCanary, Trial
from enginesmith.options.build import BuildOptions

T = TypeVar("T")


class Typed(TypeDecorator[Any]):
    """A record as JSON. A field added to a record needs a default, so that old rows still load."""

    impl = JSON
    cache_ok = True

    def __init__(self, kind: Any) -> None:
        super().__init__(none_as_null=True)
        self.kind = kind

    def process_bind_param(self, value: Any, dialect: Dialect) -> Any:
        return msgspec.json.decode(msgspec.json.encode(value))

    def process_result_value(self, value: Any, dialect: Dialect) -> Any:
        return None if value is None else msgspec.convert(value, self.kind, str_keys=True)


class Findings(Typed):
    """Findings in the form that clients get, which hosts of an earlier release can read too."""

    cache_ok = True

    def __init__(self) -> None:
        super().__init__(list[FindingReply])

    def process_bind_param(self, value: Any, dialect: Dialect) -> Any:
        return super().process_bind_param([FindingReply.of(one) for one in value], dialect)


class Time(TypeDecorator[datetime]):
    """Holds a time in UTC, which SQLite stores without its zone."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and (value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC))


def as_record(kind: type[T], row: Row[Any]) -> T:
    return kind(**{field.name: row._mapping[field.name] for field in fields(kind)})  # type: ignore[arg-type]


def _of_version() -> ForeignKeyConstraint:
    return ForeignKeyConstraint(
        ["model", "version"], ["versions.model", "versions.version"], ondelete="CASCADE"
    )


_Serial = BigInteger().with_variant(Integer, "sqlite")

metadata = MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "fk": "fk_%(table_name)s_%(referred_table_name)s",
        "uq": "uq_%(table_name)s_%(column_0_name)s",
        "ix": "ix_%(table_name)s_%(column_0_name)s",
    }
)

# One row. It rises with every change to what may serve, so hosts poll nothing else.
revision = Table(
    "revision",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("number", BigInteger, nullable=False),
)

# A row outlives its versions, so that no version number is used twice.
models = Table(
    "models",
    metadata,
    Column("name", String(64), primary_key=True),
    Column("last_version", Integer, nullable=False),
    Column("pinned_version", Integer),
    Column("keep_loaded", Boolean, nullable=False, default=False),
    Column("replicas", Integer, nullable=False, server_default="1"),
    Column("isolated", Boolean, nullable=False, server_default=false()),
    Column("canary", Typed(Trial)),
    Column("shadow", Typed(Trial)),
    Column("failed_canary", Typed(FailedCanary)),
)

versions = Table(
    "versions",
    metadata,
    Column("model", ForeignKey("models.name"), primary_key=True),
    Column("version", Integer, primary_key=True, autoincrement=False),
    Column("upload", Typed(Upload), nullable=False),
    Column("active_build", String(32)),
    # Whether a rollback set active_build, so that following the newest version unsets it.
    Column("pinned_by_rollback", Boolean, nullable=False, server_default=false()),
    Column("idempotency_key", String(64), unique=True),
    Column("stated_backend", String(16)),
    Column("stated_stage", Boolean),
    Column("tags", Typed(dict[str, str])),
    Column("staged", Boolean, nullable=False, server_default=false()),
    Column("created_at", Time, nullable=False),
)

builds = Table(
    "builds",
    metadata,
    Column("number", _Serial, primary_key=True),
    Column("id", String(32), nullable=False, unique=True),
    Column("model", String(64), nullable=False),
    Column("version", Integer, nullable=False),
    Column("state", String(16), nullable=False, index=True),
    Column("backend", String(16), nullable=False),
    Column("options", Typed(BuildOptions), nullable=False),
    Column("wanted", Text),
    Column("refit", Typed(RefitOrigin)),
    # Set on a build that a host queued by itself, so that it happens once.
    Column("rebuild_key", Text, unique=True),
    Column("reuse_key", String(64), index=True),
    Column("attempt", Integer, nullable=False, default=0),
    Column("lost_attempts", Integer, nullable=False, default=0),
    Column("lease_until", Double),
    Column("phase", String(32), nullable=False, default="queued"),
    Column("fraction", Double, nullable=False, default=0.0),
    Column("error", Text),
    Column("findings", Findings(), nullable=False, default=[]),
    Column("target", Typed(Target)),
    Column("signature", Typed(Signature)),
    Column("verification", Typed(Verification)),
    Column("artifacts", Typed(Artifacts)),
    Column("reproducer", Typed(Blob)),
    Column("speed", Typed(Speed)),
    Column("precisions", Typed(list[PrecisionCandidate])),
    # Of a rebuild. An upload stages its version.
    Column("staged", Boolean, nullable=False, server_default=false()),
    # Its place in the order in which the model's builds last went live. Null if it never did.
    Column("went_live", Integer),
    # A rollback left it, and nobody has chosen it by name since.
    Column("rolled_back", Boolean, nullable=False, server_default=false()),
    # Of the request that queued it.
    Column("traceparent", String(55)),
    Column("created_at", Time, nullable=False),
    Column("started_at", Time),
    Column("finished_at", Time),
    _of_version(),
    Index(None, "model", "version"),
    sqlite_autoincrement=True,
)

build_logs = Table(
    "build_logs",
    metadata,
    Column("number", _Serial, primary_key=True),
    Column("build", ForeignKey("builds.id", ondelete="CASCADE"), nullable=False),
    # Whole lines, each with its newline.
    Column("text", Text, nullable=False),
    Index(None, "build", "number"),
    sqlite_autoincrement=True,
)

workers = Table(
    "workers",
    metadata,
    Column("id", String(32), primary_key=True),
    Column("host", Text, nullable=False),
    Column("targets", Typed(list[Target]), nullable=False),
    Column("alive_until", Double, nullable=False),
)

# One row, which the mark in this database's blob store must match.
store_tie = Table(
    "store_tie",
    metadata,
    Column("id", String(32), primary_key=True),
    Column("store_place", Text),
    Column("used_at", Double, nullable=False),
)

blobs = Table("blobs", metadata, Column("sha256", String(64), primary_key=True))

# A blob is used by a version, or held for a while by whoever is about to store it. A row with
# neither keeps it for another database that may share the store.
blob_uses = Table(
    "blob_uses",
    metadata,
    Column("number", _Serial, primary_key=True),
    Column("sha256", ForeignKey("blobs.sha256"), nullable=False, index=True),
    Column("model", String(64)),
    Column("version", Integer),
    Column("held_until", Double),
    _of_version(),
    Index(None, "model", "version"),
    sqlite_autoincrement=True,
)

# A delete that the store may yet carry out. Its blob is not stored again before `until`.
blob_deletions = Table(
    "blob_deletions",
    metadata,
    Column("id", String(32), primary_key=True),
    Column("sha256", String(64), nullable=False),
    Column("until", Double, nullable=False),
)

traffic = Table(
    "traffic",
    metadata,
    Column("model", ForeignKey("models.name"), primary_key=True),
    Column("histogram", Typed(list[Seen]), nullable=False),
)

keys = Table(
    "keys",
    metadata,
    Column("name", String(64), primary_key=True),
    Column("digest", String(64), nullable=False),
    Column("role", String(16), nullable=False),
    Column("models", Typed(tuple[str, ...])),
    Column("created_at", Time, nullable=False),
)

# With no foreign keys, as an event outlives its model and its key.
events = Table(
    "events",
    metadata,
    Column("id", _Serial, primary_key=True),
    Column("time", Time, nullable=False),
    Column("key", String(64)),
    Column("request_id", String(64)),
    Column("action", String(32), nullable=False),
    Column("model", String(64), index=True),
    Column("version", Integer),
    Column("details", Typed(dict[str, Any]), nullable=False),
    sqlite_autoincrement=True,
)

# Which host holds a sequence's state. `sequence_claims.py` tells the states.
sequence_claims = Table(
    "sequence_claims",
    metadata,
    Column("ticket", BigInteger, primary_key=True, autoincrement=False),
    Column("name", LargeBinary, nullable=False, index=True),
    Column("host", String(32), nullable=False),
    Column("state", String(16), nullable=False),
    Column("renewed_at", Double, nullable=False),
    Index(None, "host", "state"),
)
