"""The build worker: announces its targets, and runs builds on each of its devices."""

import fcntl
import logging
import signal
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from enginesmith import __version__
from enginesmith.builder.worker.attempt import Attempt
from enginesmith.builder.worker.overlap import Need, Room
from enginesmith.builder.worker.rechecker import Rechecker
from enginesmith.catalog import Catalog
from enginesmith.catalog.database import DatabaseAway
from enginesmith.catalog.queue import ClaimLost
from enginesmith.catalog.records import BuildRecord, Worker
from enginesmith.core.devices import BuildSlot, build_slots
from enginesmith.core.errors import Unavailable
from enginesmith.core.targets import Host
from enginesmith.system.logs import configure_logging
from enginesmith.system.processes import begin_child
from enginesmith.system.scratch import sweep_scratch
from enginesmith.system.settings import Settings
from enginesmith.system.traces import open_traces

log = logging.getLogger("enginesmith.builder.worker.main")

_POLL_SECONDS = 0.25
_PAUSE_SECONDS = 1.0
_WARNING_SECONDS = 60.0


@dataclass(frozen=True)
class WorkerTask:
    settings: Settings
    host: Host


class BuildWorker:
    def __init__(self, settings: Settings, host: Host) -> None:
        self._settings = settings
        self._catalog = Catalog(settings)
        self._slots = build_slots(host, settings.build_gpus)
        targets = dict.fromkeys(target for slot in self._slots for target in slot.targets)
        self._identity = Worker(uuid.uuid4().hex, socket.gethostname(), list(targets))
        self._stopping = threading.Event()
        self._next_warning = 0.0
        self._traces = open_traces(__version__)

    def run(self) -> None:
        """Takes builds until SIGTERM or SIGINT, which gives running builds back to the queue."""
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: self._stopping.set())
        log.info("Building for %s", ", ".join(map(str, self._identity.targets)))
        # This thread only waits: a handler that interrupts a use of the event would deadlock.
        threads = [threading.Thread(target=self._fill, args=[slot]) for slot in self._slots]
        threads.append(threading.Thread(target=self._attend))
        for thread in threads:
            thread.start()
        for thread in threads:
            while thread.is_alive():
                thread.join(_PAUSE_SECONDS)
        with suppress(DatabaseAway):
            self._catalog.queue.withdraw(self._identity)
        if self._traces:
            self._traces.close()

    def _attend(self) -> None:
        while not self._stopping.is_set():
            with self._surviving("The worker cannot announce itself"):
                self._catalog.queue.recover_lost()
                self._catalog.queue.announce(self._identity)
            with self._surviving("The worker cannot tidy its files"):
                sweep_scratch(self._settings)
                self._catalog.blobs.store.tidy(self._catalog.blobs.known)
            self._stopping.wait(self._settings.build_lease_seconds / 4)

    def _fill(self, slot: BuildSlot) -> None:
        rechecker = Rechecker(self._settings, self._catalog, self._stopping)
        room = Room.of(self._settings, slot, len(self._slots))
        while not self._stopping.is_set():
            with self._surviving("The worker cannot build"), self._turn(slot) as ours:
                if ours:
                    self._build_all(slot, room)
            with self._surviving("The worker cannot recheck older builds"):
                if not self._stopping.is_set() and not rechecker.run_next():
                    self._stopping.wait(_POLL_SECONDS)

    def _build_all(self, slot: BuildSlot, room: Room) -> None:
        """Runs builds in the queue's order, as many at once as fit, until none is left."""
        running: dict[Future[None], Need] = {}
        with ThreadPoolExecutor(room.builds) as threads:
            while not self._stopping.is_set():
                running = {attempt: need for attempt, need in running.items() if not attempt.done()}
                if claimed := self._claim(slot, room, list(running.values())):
                    running[threads.submit(self._attempt, slot, claimed[0])] = claimed[1]
                elif running:
                    wait(running, _POLL_SECONDS, FIRST_COMPLETED)
                else:
                    return

    def _claim(
        self, slot: BuildSlot, room: Room, running: list[Need]
    ) -> tuple[BuildRecord, Need] | None:
        """Takes the next build if it fits beside those that run. Alone, any build fits."""
        queue = self._catalog.queue
        if len(running) >= room.builds or not (build := queue.next_for(slot.targets)):
            return None
        try:
            need = Need.of(build, queue.upload_of(build), slot)
        except ClaimLost:  # Its version has just been deleted.
            return None
        if running and not room.admits(need, running):
            return None
        claimed = queue.claim(slot.targets, only=build.id)
        return (claimed, need) if claimed else None

    def _attempt(self, slot: BuildSlot, build: BuildRecord) -> None:
        with self._surviving("The worker cannot build"):
            Attempt(self._settings, self._catalog, slot, build, self._stopping).run(self._traces)

    @contextmanager
    def _turn(self, slot: BuildSlot) -> Iterator[bool]:
        """Yields whether this worker may use the slot now.

        Workers that share a host and data folder take turns on each GPU.
        """
        if slot.gpu is None:
            yield True
            return
        with (self._settings.data_path / f"{slot.gpu.uuid}.lock").open("w") as file:
            locked = False
            with suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                locked = True
            yield locked

    @contextmanager
    def _surviving(self, event: str) -> Iterator[None]:
        """Logs an error and pauses, so that the worker goes on.

        An interrupted build's lease runs out, and it is queued again.
        """
        try:
            yield
        except (Unavailable, OSError) as error:
            if time.monotonic() >= self._next_warning:
                self._next_warning = time.monotonic() + _WARNING_SECONDS
                log.warning("%s: %s", event, error)
            self._stopping.wait(_PAUSE_SECONDS)
        except Exception:
            log.exception(event)
            self._stopping.wait(_PAUSE_SECONDS)


def main() -> None:
    task = begin_child(WorkerTask)
    configure_logging(task.settings, "worker")
    BuildWorker(task.settings, task.host).run()
