"""One attempt at a claimed build: reuse an equal one, or stage, run and store."""

import hashlib
import logging
import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec

from enginesmith import __version__
from enginesmith.backends.interface import BackendConfig
from enginesmith.builder.job import BuildJob, BuildResult
from enginesmith.builder.worker.build_process import KERNELS_SKIPPED, Limits
from enginesmith.builder.worker.children import run_job
from enginesmith.builder.worker.lease import Lease
from enginesmith.builder.worker.pipelines import build_pipeline
from enginesmith.builder.worker.spans import trace_attempt
from enginesmith.builder.worker.staging import stage_job
from enginesmith.catalog import Catalog
from enginesmith.catalog.blob_store import DamagedBlob, StoreAway, checked_path, measure
from enginesmith.catalog.database import DatabaseAway
from enginesmith.catalog.inventory import awaits_proof
from enginesmith.catalog.queue import ClaimLost
from enginesmith.catalog.records import Artifacts, Blob, BuildRecord, Outcome, Upload
from enginesmith.core.devices import BuildSlot
from enginesmith.core.errors import Unavailable
from enginesmith.core.findings import Finding
from enginesmith.core.signature import Signature, reading_revision_after
from enginesmith.system.scratch import scratch_folder
from enginesmith.system.settings import Settings
from enginesmith.system.traces import Traces

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0
_OUTAGE_SECONDS = 300.0
_FULL_DISK_BYTES = 2**20

T = TypeVar("T")


class _Stopping(Exception):
    pass


class Attempt:
    def __init__(
        self,
        settings: Settings,
        catalog: Catalog,
        slot: BuildSlot,
        build: BuildRecord,
        stopping: threading.Event,
    ) -> None:
        self._settings = settings
        self._catalog = catalog
        self._gpu = slot.gpu
        self._target = next(target for target in slot.targets if target.backend == build.backend)
        self._build = build
        self._stopping = stopping
        self._repeated: Signature | None = None
        # What the attempt's trace says, until it has an outcome.
        self._error_code: str | None = "interrupted"
        self._lease = Lease(catalog.queue, build, settings.max_log_bytes)

    def run(self, traces: Traces | None) -> None:
        with self._lease:
            try:
                self._run_or_fail()
            except _Stopping:
                line = "The worker is stopping. The build is queued again."
                self._catalog.queue.release(self._build, self._lease.closing_log(line))
            except ClaimLost:
                log.info("Build %s was cancelled, deleted or taken over", self._build.id)
            finally:
                if traces:
                    trace_attempt(traces, self._build, self._lease.phases, self._error_code)

    def _run_or_fail(self) -> None:
        build = self._build
        self._lease.log(f"Building {build.model} version {build.version} for {self._target}.")
        try:
            upload = self._patiently(lambda: self._catalog.queue.upload_of(build))
            repeated = self._patiently(lambda: self._catalog.queue.repeated_by(build))
            self._repeated = repeated.signature if repeated else None
            key = self._reuse_key(upload)
            if not self._patiently(lambda: self._reuse(key)):
                with scratch_folder(self._settings, "build") as folder:
                    self._store(self._compile(upload, folder), key)
        except (DatabaseAway, ClaimLost, _Stopping):
            raise
        except DamagedBlob as error:
            self._fail("upload_damaged", error.message, "Upload the model again.")
        except (OSError, Unavailable) as error:
            message = f"The worker cannot read or write its files: {str(error).rstrip('.')}."
            self._fail("storage_failed", message, "Free or repair its storage, then build again.")
        except Exception as error:
            log.exception("Build %s met a fault in the worker", build.id)
            message = f"The worker met something unexpected: {error!r:.300}."
            self._fail("internal_error", message, "The worker's own log tells more.")

    def _reuse_key(self, upload: Upload) -> str:
        # A GPU's size can decide how wide a profile is.
        gpu = self._gpu and (self._gpu.name, self._gpu.memory_bytes)
        refit = self._build.refit
        reading = reading_revision_after(refit.signature if refit else self._repeated)
        identity = (__version__, upload, self._build.options, self._target, reading, gpu)
        return hashlib.sha256(msgspec.json.encode(identity, order="sorted")).hexdigest()

    def _reuse(self, key: str) -> bool:
        equal = self._catalog.queue.find_equal(key)
        if (
            not equal
            or not equal.artifacts
            or awaits_proof(equal)
            or (equal.verification and equal.verification.passed is False)
        ):
            return False
        blobs = equal.artifacts.blobs()
        with self._catalog.blobs.holding(blobs):
            try:
                for blob in blobs:
                    checked_path(self._catalog.blobs.store, blob)
            except DamagedBlob:
                return False
            # Another model may be another team's.
            which = f"build {equal.id}" if equal.model == self._build.model else "an earlier build"
            self._lease.log(f"Reusing the engine of {which}, which is equal to this one.")
            outcome = Outcome(
                None,
                equal.findings,
                equal.target,
                equal.signature,
                equal.verification,
                equal.artifacts,
                speed=equal.speed,
                precisions=equal.precisions,
            )
            self._finish(outcome, key)
        return True

    def _compile(self, upload: Upload, folder: Path) -> BuildResult:
        config = BackendConfig.of(self._settings, gpu=self._gpu is not None)

        def stage() -> BuildJob:
            fresh = Path(tempfile.mkdtemp(dir=folder))
            job = stage_job(self._catalog.blobs.store, self._build, upload, fresh, config)
            return replace(job, repeated=self._repeated)

        job, limits = self._patiently(stage), Limits.of(self._settings)
        if upload.uses is None:
            result = run_job(job, self._lease, limits, self._gpu, self._checkpoint)
        else:
            result = build_pipeline(job, upload.uses, self._settings, self._lease, self._checkpoint)
        # Each library fails in its own way on a full disk, and most seem to blame the model.
        if result.error and shutil.disk_usage(folder).free < _FULL_DISK_BYTES:
            raise OSError("its disk is full")
        return result

    def _checkpoint(self) -> None:
        self._lease.require_held()
        if self._stopping.is_set():
            raise _Stopping

    def _store(self, result: BuildResult, key: str) -> None:
        target = result.target or self._target
        outcome = Outcome(
            result.error, result.findings, target, result.signature, result.verification
        )
        outcome = replace(outcome, speed=result.speed, precisions=result.precisions)
        paths = (result.engine, result.onnx, result.reference, result.reproducer)
        blobs: dict[Path, Blob] = {path: measure(path) for path in paths if path}
        if result.reproducer:
            outcome = replace(outcome, reproducer=blobs[result.reproducer])
        if result.engine and result.onnx and not result.error:
            self._lease.progress("store", 0.0)
            reference = blobs[result.reference] if result.reference else None
            built = Artifacts(blobs[result.engine], blobs[result.onnx], reference, result.recipe)
            outcome = replace(outcome, artifacts=built)
        # What TensorRT refused may build once a plugin is installed, and kernels that it skipped
        # may fit the next time.
        is_hampered = any(finding.code == KERNELS_SKIPPED for finding in result.findings)
        reusable = outcome.artifacts and target.backend == self._target.backend and not is_hampered
        # A pipeline depends on what is installed, and on the engines that its models have now.
        reusable = reusable and target.backend != "python"
        with ExitStack() as stack:
            self._patiently(
                lambda: stack.enter_context(self._catalog.blobs.holding(blobs.values()))
            )
            for path, blob in blobs.items():
                self._patiently(partial(self._catalog.blobs.store.put, blob, path))
            self._finish(outcome, key if reusable else None)

    def _fail(self, code: str, message: str, fix: str) -> None:
        finding = Finding("error", code, message, fix)
        self._finish(Outcome(f"{message} {fix}", [finding], self._target), None)

    def _finish(self, outcome: Outcome, key: str | None) -> None:
        line = f"Failed: {outcome.error}" if outcome.error else "Succeeded."
        finish = partial(self._catalog.queue.finish, self._build, outcome, key)
        self._patiently(lambda: finish(self._lease.closing_log(line)))
        errors = (finding.code for finding in outcome.findings if finding.severity == "error")
        self._error_code = next(errors, "build_failed") if outcome.error else None
        log.info("Build %s %s", self._build.id, "failed" if outcome.error else "succeeded")

    def _patiently(self, step: Callable[[], T]) -> T:
        """Runs a step, and waits for a database or store that is away, as an engine may have taken
        an hour."""
        deadline = time.monotonic() + _OUTAGE_SECONDS
        while True:
            try:
                return step()
            except (DatabaseAway, StoreAway):
                if time.monotonic() > deadline:
                    raise
            self._stopping.wait(_RETRY_SECONDS)
            self._checkpoint()
