"""What the supervisor and its API processes tell each other."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from msgspec import Struct

from enginesmith.core.findings import Verification
from enginesmith.core.keys import Key
from enginesmith.core.signature import Signature
from enginesmith.core.targets import Host
from enginesmith.core.traffic import Seen
from enginesmith.ipc.recent_requests import NotedRequest
from enginesmith.ipc.routes import ModelRoutes
from enginesmith.ipc.usage import Usage
from enginesmith.system.settings import Settings


@dataclass(frozen=True)
class ApiTask:
    settings: Settings
    host: Host
    index: int
    listener_fd: int
    control_fd: int
    shared_memory_fd: int
    tickets_fd: int
    grpc_address: str | None = None
    # The host's name in its claims on sequences. None if it need not claim them.
    claimant: str | None = None


class LoadedEngine(Struct):
    model: str
    version: int
    build: str
    state: str
    # The GPU's index, or None on the CPU.
    gpu: int | None
    memory_bytes: int
    pid: int | None


class HostStatus(Struct):
    engines: list[LoadedEngine]
    usage: dict[str, dict[int, Usage]]
    # HTTP replies of every kind, by status.
    replies: dict[int, int]
    runner_restarts: int


class RouteChanges(Struct, tag=True):
    """Brings the routes of the models that changed, with None for one that is gone."""

    models: dict[str, ModelRoutes | None]
    # All the named keys, if they may have changed.
    keys: list[Key] | None = None


class RunnerEnded(Struct, tag=True):
    """Comes before the routes that leave it out."""

    # To follow "Its runner".
    how: str
    kind: Literal["crashed", "stuck", "killed"]
    # Of all its engines.
    addresses: list[str]
    # The journal's entries of those that were at work.
    running: dict[str, int]


class Examine(Struct, tag=True):
    """Asks an API process to run the examples of a pipeline that has just loaded."""

    address: str
    model: str
    signature: Signature
    examples: Path
    tolerance: float | None


class Examined(Struct, tag=True):
    address: str
    verification: Verification


class Ping(Struct, tag=True):
    id: int


class Pong(Struct, tag=True):
    """Says that all earlier changes are in force, and hands over what was counted since."""

    id: int
    usage: dict[str, dict[int, Usage]]
    traffic: dict[str, list[Seen]]
    replies: dict[int, int]
    requests: list[NotedRequest]


class Demand(Struct, tag=True):
    """Asks the supervisor to load a build, as a request waits for it."""

    build: str
    # A shadow's copy does not wait, and must not cost another engine its place.
    evicts: bool = True
    # A question of readiness must not undo an unload.
    insists: bool = True


class Refresh(Struct, tag=True):
    """Asks the supervisor to read the catalog now.

    Done comes when every API process has the result.
    """

    id: int
    save_traffic: bool = False


class Unload(Struct, tag=True):
    id: int
    model: str
    version: int | None


class Inspect(Struct, tag=True):
    id: int


class ListRequests(Struct, tag=True):
    """Asks for a model's latest slow and failed requests."""

    id: int
    model: str


class Done(Struct, tag=True):
    id: int
    status: HostStatus | None = None
    requests: list[NotedRequest] = []


Question = Refresh | Unload | Inspect | ListRequests
ToSupervisor = Pong | Demand | Examined | Question
ToApi = RouteChanges | RunnerEnded | Examine | Ping | Done
