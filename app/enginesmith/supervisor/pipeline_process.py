"""The supervisor's hold on a pipeline's process, which it treats as a runner with one engine."""

import asyncio
import os
import signal
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from enginesmith.catalog.blob_store import checked_path
from enginesmith.catalog.inventory import awaits_verification
from enginesmith.catalog.records import BuildRecord
from enginesmith.ipc.control_messages import Examine
from enginesmith.ipc.runner_messages import FromRunner, Loaded, LoadFailed
from enginesmith.supervisor.runner_process import Replica, RunnerProcess


class PipelineProcess(RunnerProcess):
    _module = "enginesmith.pipeline.main"
    _examples: Path | None = None
    _examination: "asyncio.Task[None] | None" = None

    async def _live(self, run_memory_bytes: int, journal_fd: int) -> int | None:
        """Runs the process to its end, in a folder that goes with it."""
        scratch = self._setup.scratch
        with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as folder:
            self._setup = replace(self._setup, scratch=Path(folder))
            try:
                return await super()._live(run_memory_bytes, journal_fd)
            finally:
                if self._examination:
                    self._examination.cancel()

    def kill(self) -> None:
        """Kills the process if it has started, as before that it holds nothing."""
        if self._process:
            self._end()

    def _fetch(self, build: BuildRecord) -> tuple[Path, Path | None]:
        assert build.artifacts is not None
        if awaits_verification(build) and (examples := build.artifacts.reference):
            self._examples = checked_path(self._setup.store, examples)
        return checked_path(self._setup.store, build.artifacts.engine), None

    def _hear(self, message: FromRunner) -> None:
        if isinstance(message, Loaded) and self._examples:
            examining = self._examine(self.replicas[message.slot], self._examples, message)
            self._examination = asyncio.create_task(examining)
        else:
            super()._hear(message)

    async def _examine(self, replica: Replica, examples: Path, loaded: Loaded) -> None:
        """Has an API process run the examples. Only then is the pipeline ready."""
        build = replica.build
        assert build.signature is not None
        order = Examine(
            replica.address, build.model, build.signature, examples, build.options.tolerance
        )
        verification = await self._setup.examine(order)
        if verification.passed:
            loaded.verification = verification
            super()._hear(loaded)
        else:
            # With no verdict, as when a model was away, the next load tries again.
            verdict = verification if verification.passed is False else None
            reason = verification.reason or ""
            super()._hear(LoadFailed(replica.slot, reason, verification=verdict))

    def _patience(self) -> float:
        return self._heartbeat_patience() if self._examination else super()._patience()

    def _end(self) -> None:
        """Ends the process, with the programs that it has started."""
        if self._process and self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        super()._end()
