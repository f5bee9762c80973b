"""The types of the replies that most code reads. /docs describes every field."""

from typing import Any, Literal, TypedDict

from enginesmith.client.connection import Document


class Blob(TypedDict):
    sha256: str
    bytes: int


class Finding(TypedDict):
    code: str
    severity: Literal["error", "warning", "info"]
    message: str
    fix: str | None
    options: dict[str, str]
    node: str | None
    op: str | None
    scope: str | None
    input: str | None
    detail: str | None
    repaired: bool


class Tensor(TypedDict):
    name: str
    datatype: str
    shape: list[int]
    dim_names: list[str | None]
    batch_axis: int | None


class Input(Tensor):
    optional: bool
    axis_rules: list[Document]


class Progress(TypedDict):
    phase: str
    fraction: float


class Build(TypedDict):
    id: str
    model: str
    version: int
    state: Literal["queued", "running", "succeeded", "failed", "cancelled"]
    staged: bool
    rolled_back: bool
    waiting_for: str | None
    backend: str
    device: Literal["gpu", "cpu"] | None
    runtime: Document | None
    options: Document
    progress: Progress
    inputs: list[Input]
    outputs: list[Tensor]
    images: dict[str, Document]
    detector: Document | None
    text: Document | None
    labels: dict[str, int]
    profiles: dict[str, dict[str, Any]]
    batching: bool
    findings: list[Finding]
    verification: Document | None
    precision: str | None
    precisions: list[Document] | None
    speed: Document | None
    engine: Blob | None
    reproducer: Blob | None
    error: str | None
    created_at: str
    started_at: str | None
    finished_at: str | None


class Accepted(TypedDict):
    name: str
    version: int
    staged: bool
    changed: bool
    build: Build


class Serving(TypedDict):
    state: Literal["loading", "ready", "unloaded", "unavailable"]
    build: str | None
    reason: str | None


class Version(TypedDict):
    name: str
    version: int
    file: Blob
    data: dict[str, Blob]
    sample: Blob | None
    labels: Blob | None
    tokenizer: Blob | None
    examples: Blob | None
    tags: dict[str, str]
    created_at: str
    staged: bool
    active_build: str | None
    serving: Serving
    builds: list[Build]


class Model(TypedDict):
    name: str
    live_version: int | None
    pinned: bool
    live_if_deleted: int | None
    rollback_build: str | None
    keep_loaded: bool
    replicas: int
    isolated: bool
    canary: Document | None
    shadow: Document | None
    failed_canary: Document | None
    warnings: list[Finding]
    versions: list[Version]
    builds: list[Build]


class Comparison(TypedDict):
    model: str
    version: int
    build: str
    against: Document
    compatible: bool
    changes: list[Document]
    inputs: Literal["examples", "sample", "built_in", "generated"] | None
    rows: int
    sources: dict[str, int]
    outputs: dict[str, Document]
    speed: Document | None
    reason: str | None
