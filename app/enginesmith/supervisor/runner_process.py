"""The supervisor's hold on one runner and its engines, from its start to its exit."""

import asyncio
import logging
import secrets
import signal
import socket
import subprocess
import time
from collections.abc import Awaitable, Callable
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from enginesmith.backends.interface import BackendConfig
from enginesmith.catalog.blob_store import BlobStore, DamagedBlob, checked_path
from enginesmith.catalog.inventory import awaits_verification
from enginesmith.catalog.records import BuildRecord
from enginesmith.core.errors import Unavailable
from enginesmith.core.findings import Verification
from enginesmith.core.speed import Speed
from enginesmith.core.targets import Gpu
from enginesmith.ipc.channel import Channel
from enginesmith.ipc.control_messages import Examine, RunnerEnded
from enginesmith.ipc.journal import IDLE, SLOTS, open_journal, read_entry
from enginesmith.ipc.runner_messages import (
    FAILED,
    OUT_OF_MEMORY,
    STUCK,
    Alive,
    FromRunner,
    Load,
    Loaded,
    LoadFailed,
    Retire,
    RunnerTask,
)
from enginesmith.supervisor.watchdog import Watchdog
from enginesmith.system.processes import (
    describe_exit,
    environment_without_secrets,
    memory_file,
    spawn,
)
from enginesmith.system.settings import Settings

log = logging.getLogger(__name__)

_WATCH_SECONDS = 0.5
# A healthy runner may be this late with a heartbeat on top of its longest batch.
_HEARTBEAT_SLACK_SECONDS = 2.0
_CRASHES = (
    FAILED,
    -signal.SIGSEGV,
    -signal.SIGFPE,
    -signal.SIGABRT,
    -signal.SIGBUS,
    -signal.SIGILL,
)


@dataclass(frozen=True)
class RunnerSetup:
    """What all of a host's runners share."""

    settings: Settings
    store: BlobStore
    scratch: Path
    shared_memory_fd: int
    # Tells every API process.
    announce: Callable[[RunnerEnded], None]
    # Has one of them run a pipeline's examples.
    examine: Callable[[Examine], Awaitable[Verification]]


@dataclass(eq=False)
class Replica:
    """One loaded copy of a build's engine."""

    build: BuildRecord
    runner: "RunnerProcess"
    slot: int
    memory_bytes: int
    # Another engine was there first, so the process itself is not part of its size.
    has_joined: bool
    address: str = field(default_factory=lambda: f"\0enginesmith-{secrets.token_hex(12)}")
    state: Literal["loading", "ready", "retiring"] = "loading"
    # Seconds since the epoch.
    ready_since: float | None = None
    verification: Verification | None = None
    speed: Speed = field(default_factory=Speed)
    failure: LoadFailed | None = None


class RunnerProcess:
    """Starts and watches one runner, which ends with its last engine."""

    _module = "enginesmith.runner.main"

    def __init__(
        self,
        setup: RunnerSetup,
        gpu: Gpu | None,
        is_shared: bool,
        on_ready: Callable[[Replica], None],
        on_gone: Callable[[Replica], None],
    ) -> None:
        """Prepares a runner. `on_gone` is for an engine that leaves while the process goes on."""
        self._setup = setup
        self._on_ready = on_ready
        self._on_gone = on_gone
        self._process: subprocess.Popen[bytes] | None = None
        self._channel = Channel(FromRunner, self._hear)
        self._watchdog: Watchdog
        self._fetches: dict[Replica, asyncio.Task[None]] = {}
        self._is_ending = False
        self.gpu = gpu
        self.is_shared = is_shared
        self.replicas: dict[int, Replica] = {}

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    @property
    def takes_more(self) -> bool:
        is_alive = not (self._is_ending or self._channel.closed.done())
        return self.is_shared and is_alive and len(self.replicas) < SLOTS

    def add(
        self, build: BuildRecord, expected_bytes: int, ladder_bytes: int, config: BackendConfig
    ) -> Replica:
        slot = min(set(range(SLOTS)) - self.replicas.keys())
        replica = Replica(build, self, slot, expected_bytes, has_joined=bool(self.replicas))
        self.replicas[slot] = replica
        self._fetches[replica] = asyncio.create_task(self._load(replica, config, ladder_bytes))
        return replica

    def retire(self, replica: Replica) -> None:
        """Retires an engine.

        It answers what it has been sent, and goes when the API processes have hung up.
        """
        was_loading, replica.state = replica.state == "loading", "retiring"
        if was_loading and len(self.replicas) == 1:
            self._end()
        elif replica not in self._fetches:
            self._channel.send(Retire(replica.slot))

    async def live(self, run_memory_bytes: int) -> RunnerEnded:
        """Runs the process to its end. `replicas` then holds those that it still had."""
        try:
            with open(memory_file("journal"), "rb") as file:
                journal = open_journal(file.fileno())
                code = await self._live(run_memory_bytes, file.fileno())
        except OSError as error:
            for replica in self.replicas.values():
                replica.failure = LoadFailed(replica.slot, f"Its runner could not start: {error}")
            return RunnerEnded("could not start", "killed", [], {})
        finally:
            self._end()
            for fetch in self._fetches.values():
                fetch.cancel()
        entries = {one.address: read_entry(journal, one.slot) for one in self.replicas.values()}
        running = {address: entry for address, entry in entries.items() if entry != IDLE}
        return RunnerEnded(*_describe_ending(code), list(entries), running)

    async def _live(self, run_memory_bytes: int, journal_fd: int) -> int | None:
        """Runs the process, and returns its exit status, or None if it hung."""
        settings = self._setup.settings
        ours, theirs = socket.socketpair()
        with closing(await self._channel.open(ours)) as channel, theirs:
            if self._is_ending:
                return 0
            self._process = process = self._spawn(run_memory_bytes, theirs.fileno(), journal_fd)
            theirs.close()
            self._watchdog = watchdog = Watchdog(process.pid, settings.stall_seconds)
            while not channel.closed.done() and not watchdog.has_hung():
                watchdog.busy_seconds = self._patience()
                await asyncio.wait([channel.closed], timeout=_WATCH_SECONDS)
            has_hung = not channel.closed.done()
            self._end()
        # Not on a thread, as those may all be waiting for the database.
        while process.poll() is None:
            await asyncio.sleep(0.02)
        return None if has_hung else process.returncode

    def _patience(self) -> float:
        if any(replica.ready_since is None for replica in self.replicas.values()):
            return self._setup.settings.load_timeout_seconds
        return self._heartbeat_patience()

    def _heartbeat_patience(self) -> float:
        return self._setup.settings.batch_timeout_seconds + _HEARTBEAT_SLACK_SECONDS

    def _spawn(
        self, run_memory_bytes: int, control_fd: int, journal_fd: int
    ) -> "subprocess.Popen[bytes]":
        setup, build = self._setup, next(iter(self.replicas.values())).build
        name = "shared" if self.is_shared else f"{build.model}/{build.version}"
        descriptors = (control_fd, setup.shared_memory_fd, journal_fd)
        settings, on_gpu = setup.settings.without_secrets(), self.gpu is not None
        return spawn(
            self._module,
            RunnerTask(name, settings, on_gpu, self.is_shared, run_memory_bytes, *descriptors),
            environment=environment_without_secrets(self.gpu) | {"TMPDIR": str(setup.scratch)},
            pass_fds=descriptors,
        )

    async def _load(self, replica: Replica, config: BackendConfig, ladder_bytes: int) -> None:
        build, slot = replica.build, replica.slot
        assert build.artifacts is not None
        assert build.signature is not None
        try:
            engine, reference = await asyncio.to_thread(self._fetch, build)
        except Exception as error:
            if not isinstance(error, Unavailable | OSError):
                log.exception("An engine could not be fetched")
            replica.failure = LoadFailed(slot, str(error), isinstance(error, DamagedBlob))
        del self._fetches[replica]
        if replica.failure or replica.state == "retiring":
            self._remove(replica)
            return
        self._channel.send(
            Load(
                slot,
                build.backend,
                engine,
                build.artifacts.engine.sha256,
                build.signature.as_proved(),
                reference,
                awaits_verification(build),
                config,
                ladder_bytes,
                replica.address,
            )
        )

    def _fetch(self, build: BuildRecord) -> tuple[Path, Path | None]:
        """Fetches an engine and its reference.

        The runner compares the engine with its SHA-256 itself.
        """
        store, artifacts = self._setup.store, build.artifacts
        assert artifacts is not None
        engine = store.local_path(artifacts.engine)
        return engine, checked_path(store, artifacts.reference) if artifacts.reference else None

    def _hear(self, message: FromRunner) -> None:
        self._watchdog.feed()
        if isinstance(message, Alive):
            for slot, size in message.memory_bytes.items():
                self.replicas[slot].memory_bytes = size
            return
        replica = self.replicas[message.slot]
        if isinstance(message, Loaded):
            replica.memory_bytes, replica.verification = message.memory_bytes, message.verification
            if replica.state == "loading":
                replica.state, replica.ready_since = "ready", time.time()
                replica.speed = Speed(message.timings, message.memory_bytes)
                self._on_ready(replica)
            return
        if isinstance(message, LoadFailed):
            replica.failure, replica.verification = message, message.verification
        self._remove(replica)

    def _remove(self, replica: Replica) -> None:
        """Removes a replica.

        The last one counts until the process has exited, as only then is its memory free.
        """
        if len(self.replicas) == 1:
            self._end()
        else:
            self._on_gone(self.replicas.pop(replica.slot))

    def _end(self) -> None:
        self._is_ending = True
        if self._process:
            self._process.kill()


def _describe_ending(code: int | None) -> tuple[str, Literal["crashed", "stuck", "killed"]]:
    if code is None:
        return "stopped answering, and was killed", "stuck"
    if code == STUCK:
        return "could not stop a run or a load, and ended", "stuck"
    if code == OUT_OF_MEMORY:
        return "passed its limit on memory (ENGINESMITH_PIPELINE_MEMORY_MB)", "crashed"
    how = "met an error of CUDA" if code == FAILED else describe_exit(code)
    return how, "crashed" if code in _CRASHES else "killed"
