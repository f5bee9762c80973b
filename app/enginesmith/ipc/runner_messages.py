"""What a runner hears from API processes and its supervisor, and what it answers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from msgspec import Struct

from enginesmith.backends.interface import BackendConfig
from enginesmith.core.findings import Verification
from enginesmith.core.signature import Signature
from enginesmith.core.speed import Timing
from enginesmith.core.targets import Backend
from enginesmith.core.tensors import Shape
from enginesmith.system.settings import Settings

DEFAULT_PRIORITY = 10


@dataclass(frozen=True)
class RunnerTask:
    name: str
    backend: Backend
    engine: Path
    engine_sha256: str
    signature: Signature
    # ONNX Runtime's answers, which the lanes must give too.
    reference: Path | None
    # Its build could not run it.
    awaits_verification: bool
    config: BackendConfig
    ladder_bytes: int
    # Only those that hold no secret.
    settings: Settings
    # In the abstract namespace, so a killed runner leaves no file behind.
    address: str
    control_fd: int
    shared_memory_fd: int


class Request(Struct, array_like=True, gc=False):
    id: int
    # Per input, in the signature's order: its bytes, or their offset in shared memory.
    shapes: tuple[Shape, ...]
    data: tuple[bytes | int, ...]
    outputs: tuple[str, ...]
    profile: str | None
    priority: int
    # Both on the monotonic clock, which a host's processes share.
    sent: float
    deadline: float


class Reply(Struct, array_like=True, gc=False, tag=0):
    id: int
    shapes: list[Shape]
    data: list[bytes]
    profile: str
    batch_size: int
    queue_seconds: float
    compute_seconds: float
    # True for one request of each run, so that runs are counted once.
    leads: bool


class Failure(Struct, array_like=True, gc=False, tag=1):
    id: int
    cause: Literal["deadline", "inputs", "memory"]
    reason: str = ""


class Alive(Struct, tag=True):
    """Sent once loaded, then each second in which no batch is overdue."""

    memory_bytes: int
    # Of the warm shapes, in the first message only.
    timings: list[Timing] = []


class Verified(Struct, tag=True):
    verification: Verification


class LoadFailed(Struct, tag=True):
    reason: str
    damaged: bool = False


class Retire(Struct, tag=True):
    """Exit when every API process has hung up."""
