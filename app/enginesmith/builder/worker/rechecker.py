"""Has older releases' builds checked again, while no build waits for the worker."""

import logging
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

from enginesmith.backends.interface import BackendConfig
from enginesmith.builder.job import BuildResult
from enginesmith.builder.worker.build_process import Limits, run_in_child
from enginesmith.builder.worker.staging import stage_recheck
from enginesmith.catalog import Catalog
from enginesmith.catalog.blob_store import DamagedBlob
from enginesmith.catalog.queue import ClaimLost
from enginesmith.catalog.records import BuildRecord
from enginesmith.system.scratch import scratch_folder
from enginesmith.system.settings import Settings

log = logging.getLogger(__name__)

# Looking reads every stored signature. New ones come only from hosts that are not upgraded yet.
_LOOK_SECONDS = 60.0
# A recheck may fail for a passing cause, such as a lack of memory.
_RETRY_SECONDS = 3600.0


@dataclass(frozen=True)
class _DebugLog:
    """A Reporter that keeps a recheck's steps out of the log of the build."""

    build: BuildRecord

    def log(self, line: str) -> None:
        log.debug("Recheck of build %s: %s", self.build.id, line)

    def progress(self, phase: str, fraction: float) -> None:
        pass


class Rechecker:
    """Serves one of a worker's slots."""

    def __init__(self, settings: Settings, catalog: Catalog, stopping: threading.Event) -> None:
        self._settings = settings
        self._catalog = catalog
        self._stopping = stopping
        self._next_look = 0.0

    def run_next(self) -> bool:
        """Rechecks one build. Returns False if none is due."""
        if time.monotonic() < self._next_look:
            return False
        rechecks = self._catalog.rechecks
        if (build := rechecks.claim()) is None:
            self._next_look = time.monotonic() + _LOOK_SECONDS
            return False
        with suppress(ClaimLost):
            result = self._run(build)
            if result.error or not result.signature:
                log.warning("Build %s cannot be rechecked: %s", build.id, result.error)
                rechecks.postpone(build, _RETRY_SECONDS)
            else:
                rechecks.finish(build, result.signature, result.findings)
                log.info("Rechecked build %s", build.id)
        return True

    def _run(self, build: BuildRecord) -> BuildResult:
        """Raises ClaimLost if the version is deleted, or the worker stops."""
        settings, store = self._settings, self._catalog.blobs.store
        upload = self._catalog.queue.upload_of(build)
        with scratch_folder(settings, "build") as folder:
            try:
                config = BackendConfig.of(settings, gpu=False)
                job = stage_recheck(store, build, upload, folder, config)
            except DamagedBlob as error:
                return BuildResult(error.message)
            return run_in_child(job, _DebugLog(build), Limits.of(settings), None, self._checkpoint)

    def _checkpoint(self) -> None:
        if self._stopping.is_set():
            raise ClaimLost
