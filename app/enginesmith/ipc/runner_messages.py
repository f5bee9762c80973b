"""What a runner hears from API processes and its supervisor, and what it answers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from msgspec import Struct

from enginesmith.backends.interface import BackendConfig, Shortage
from enginesmith.core.findings import Verification
from enginesmith.core.resizing import Resize
from enginesmith.core.signature import Signature
from enginesmith.core.speed import BatchTiming
from enginesmith.core.targets import Backend
from enginesmith.core.tensors import Shape
from enginesmith.ipc.tickets import NO_TICKET
from enginesmith.system.settings import Settings

DEFAULT_PRIORITY = 10
# Between two `Alive` messages.
HEARTBEAT_SECONDS = 1.0
# A runner's exit status when it cannot stop a run, and after an error of CUDA.
STUCK, FAILED = 3, 4
# That of a pipeline's process that has passed its limit on memory.
OUT_OF_MEMORY = 5


@dataclass(frozen=True)
class RunnerTask:
    name: str
    # Only those that hold no secret.
    settings: Settings
    on_gpu: bool
    is_shared: bool
    # On the CPU: for all runs together.
    run_memory_bytes: int
    control_fd: int
    shared_memory_fd: int
    journal_fd: int


class Step(Struct, array_like=True, gc=False):
    """A request's place in a sequence."""

    sequence_id: str
    starts: bool
    ends: bool
    # The API process fills in the rest. The first three are those of `tickets.Entry`.
    name: bytes = b""
    ticket: int = NO_TICKET
    replica: int = 0
    has_run: bool = False


class Request(Struct, array_like=True, gc=False, tag=0):
    # Positive, and unlike those of other API processes.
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
    # The start and end of a block of shared memory, for the outputs that fit it.
    room: tuple[int, int] | None = None
    # It was in a batch that failed, and must now show whether it was at fault.
    alone: bool = False
    # Unless it starts a sequence, the runner puts the stored state in place of the one sent.
    step: Step | None = None


class Cancel(Struct, array_like=True, gc=False, tag=1):
    """Nobody waits for that request. It is answered all the same, which frees its memory."""

    id: int


class Jpeg(Struct, array_like=True, gc=False, tag=2):
    """A file to decode on the GPU. The reply's one output is its pixels."""

    id: int
    # Its bytes, or their offset in shared memory.
    file: bytes | int
    size: int
    resize: Resize
    deadline: float
    room: tuple[int, int] | None


class Reply(Struct, array_like=True, gc=False, tag=0):
    id: int
    shapes: list[Shape]
    # Per output: its bytes, or their offset in the request's room.
    data: list[bytes | int]
    profile: str
    batch_size: int
    queue_seconds: float
    compute_seconds: float
    # True for one request of each run, so that runs are counted once.
    leads: bool


class Failure(Struct, array_like=True, gc=False, tag=1):
    id: int
    cause: Literal[
        "deadline", "inputs", "memory", "size", "jpeg", "sequence_lost", "sequences_full"
    ]
    reason: str = ""


# One message holds all that one turn of its sender's loop has brought about, such as a whole batch.
ToPort = list[Request | Jpeg | Cancel]
FromPort = list[Reply | Failure]


class Load(Struct, tag=True):
    # The engine's number in this runner, and its place in the journal.
    slot: int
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
    # In the abstract namespace, so a killed runner leaves no file behind.
    address: str


class Retire(Struct, tag=True):
    """Tells a runner to unload an engine when every API process has hung up."""

    slot: int


class Loaded(Struct, tag=True):
    slot: int
    memory_bytes: int
    # Of the warm shapes.
    timings: list[BatchTiming]
    verification: Verification | None


class LoadFailed(Struct, tag=True):
    slot: int
    reason: str
    damaged: bool = False
    verification: Verification | None = None
    shortage: Shortage | None = None


class Unloaded(Struct, tag=True):
    slot: int


class Alive(Struct, tag=True):
    """A runner sends this each second."""

    # By slot.
    memory_bytes: dict[int, int]


FromRunner = Loaded | LoadFailed | Unloaded | Alive
