"""The supervisor's hold on one runner, from fetching its engine to its exit."""

import asyncio
import logging
import secrets
import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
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
from enginesmith.ipc.runner_messages import Alive, LoadFailed, Retire, RunnerTask, Verified
from enginesmith.supervisor.watchdog import Watchdog
from enginesmith.system.processes import describe_exit, environment_without_secrets, spawn
from enginesmith.system.settings import Settings

log = logging.getLogger(__name__)

_WATCH_SECONDS = 0.5
# A healthy runner may be this late with a heartbeat on top of its longest batch.
_HEARTBEAT_SLACK_SECONDS = 2.0


@dataclass(frozen=True)
class RunnerSetup:
    """What all of a host's runners share."""

    settings: Settings
    store: BlobStore
    scratch: Path
    shared_memory_fd: int


class RunnerProcess:
    def __init__(
        self,
        setup: RunnerSetup,
        build: BuildRecord,
        gpu: Gpu | None,
        expected_bytes: int,
        cpu_models: int,
        on_ready: Callable[["RunnerProcess"], None],
    ) -> None:
        self._setup = setup
        self._on_ready = on_ready
        config = BackendConfig.of(setup.settings, gpu=gpu is not None)
        self._config = replace(config, cpu_models=cpu_models)
        self._process: subprocess.Popen[bytes] | None = None
        self._channel: Channel | None = None
        self._watchdog: Watchdog
        self.build = build
        self.gpu = gpu
        self.address = f"\0enginesmith-{secrets.token_hex(12)}"
        self.state: Literal["loading", "ready", "retiring"] = "loading"
        self.memory_bytes = expected_bytes
        # Seconds since the epoch.
        self.ready_since: float | None = None
        self.verification: Verification | None = None
        self.speed = Speed()
        self.failure: LoadFailed | None = None

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    async def live(self, ladder_bytes: int) -> str:
        """Run it to its end, and say how that came."""
        try:
            return await self._live(ladder_bytes)
        except (Unavailable, OSError) as error:
            self.failure = LoadFailed(str(error), damaged=isinstance(error, DamagedBlob))
        except Exception as error:
            log.exception("A runner could not be started")
            self.failure = LoadFailed(f"Its runner could not be started: {error!r}")
        return "could not start"

    def retire(self) -> None:
        """It answers what it has been sent, and exits when the API processes have hung up."""
        if self.state == "loading" and self._process:
            self._process.kill()
        elif self._channel and self._process:
            self._channel.send(Retire())
        self.state = "retiring"

    async def _live(self, ladder_bytes: int) -> str:
        files, settings = await asyncio.to_thread(self._fetch), self._setup.settings
        ours, theirs = socket.socketpair()
        self._channel = await Channel(Alive | Verified | LoadFailed, self._hear).open(ours)
        with closing(self._channel) as channel, theirs:
            if self.state == "retiring":
                return "was not needed"
            self._process = process = self._spawn(*files, ladder_bytes, theirs.fileno())
            theirs.close()
            try:
                self._watchdog = Watchdog(
                    process.pid, settings.stall_seconds, settings.load_timeout_seconds
                )
                while not channel.closed.done() and not self._watchdog.has_hung():
                    await asyncio.wait([channel.closed], timeout=_WATCH_SECONDS)
                hung = not channel.closed.done()
            finally:
                process.kill()
        # Not on a thread, as those may all be waiting for the database.
        while process.poll() is None:
            await asyncio.sleep(0.02)
        return "stopped answering, and was killed" if hung else describe_exit(process.returncode)

    def _fetch(self) -> tuple[Path, Path | None]:
        """The runner compares the engine with its SHA-256 itself."""
        store, artifacts = self._setup.store, self.build.artifacts
        assert artifacts is not None
        engine = store.local_path(artifacts.engine)
        return engine, checked_path(store, artifacts.reference) if artifacts.reference else None

    def _spawn(
        self, engine: Path, reference: Path | None, ladder_bytes: int, control_fd: int
    ) -> "subprocess.Popen[bytes]":
        build, setup, settings = self.build, self._setup, self._setup.settings
        assert build.artifacts is not None
        assert build.signature is not None
        task = RunnerTask(
            name=f"{build.model}/{build.version}",
            backend=build.backend,
            engine=engine,
            engine_sha256=build.artifacts.engine.sha256,
            signature=build.signature,
            reference=reference,
            awaits_verification=awaits_verification(build),
            config=self._config,
            ladder_bytes=ladder_bytes,
            settings=settings.without_secrets(),
            address=self.address,
            control_fd=control_fd,
            shared_memory_fd=setup.shared_memory_fd,
        )
        return spawn(
            "enginesmith.runner.main",
            task,
            environment=environment_without_secrets(self.gpu) | {"TMPDIR": str(setup.scratch)},
            pass_fds=[control_fd, setup.shared_memory_fd],
        )

    def _hear(self, message: Alive | Verified | LoadFailed) -> None:
        if isinstance(message, Alive):
            patience = self._setup.settings.batch_timeout_seconds + _HEARTBEAT_SLACK_SECONDS
            self._watchdog.busy_seconds = patience
            self._watchdog.feed()
            self.memory_bytes = message.memory_bytes
            if self.state == "loading":
                self.state, self.ready_since = "ready", time.time()
                self.speed = Speed(message.timings, message.memory_bytes)
                self._on_ready(self)
        elif isinstance(message, Verified):
            self.verification = message.verification
        else:
            self.failure = message
