"""A runner's one loop: obey the supervisor, read requests, advance each engine, write answers."""

import gc
import mmap
import os
import socket
import time
from collections import deque
from collections.abc import Callable, Container
from contextlib import suppress
from functools import partial

import numpy as np

from enginesmith.ipc.journal import IDLE, SEVERAL, SLOTS, open_journal
from enginesmith.ipc.runner_messages import (
    HEARTBEAT_SECONDS,
    Alive,
    FromRunner,
    Load,
    Loaded,
    LoadFailed,
    Retire,
    RunnerTask,
    Unloaded,
)
from enginesmith.runner.cpu_scheduler import INTERRUPT_SECONDS, CpuScheduler
from enginesmith.runner.gpu_scheduler import GpuScheduler
from enginesmith.runner.jpegs import Jpegs
from enginesmith.runner.loading import ReadyEngine, load
from enginesmith.runner.memory import GpuMemory, HostMemory
from enginesmith.runner.ports import Poller, Port
from enginesmith.runner.stacking import Outlet
from enginesmith.runner.threads import Interrupter, WorkThread
from enginesmith.system.frames import FrameReader, frame

# The loop spins while the GPU works, as CUDA's own waits do, and naps once a batch runs long.
_SPIN_SECONDS = 0.02
_NAP_SECONDS = 0.001


class Stuck(Exception):
    """An engine's work cannot be interrupted, so the runner must exit."""


class RunnerLoop:
    def __init__(self, task: RunnerTask) -> None:
        self._settings = settings = task.settings
        self._busy_poll = settings.busy_poll_ms / 1000 if task.on_gpu else 0.0
        self._shared = np.frombuffer(mmap.mmap(task.shared_memory_fd, 0), np.uint8)
        self._journal = open_journal(task.journal_fd)
        self._is_shared = task.is_shared
        self._memory = (
            GpuMemory(settings.cuda, self._shared)
            if task.on_gpu
            else HostMemory(task.run_memory_bytes)
        )
        self._interrupter = Interrupter(INTERRUPT_SECONDS)
        self._control = socket.socket(fileno=task.control_fd)
        self._orders = FrameReader(Load | Retire)
        self._wake_up = os.eventfd(0)
        self._wake = partial(os.eventfd_write, self._wake_up, 1)
        self._poller = Poller()
        self._poller.add(task.control_fd, self._read_orders)
        self._poller.add(self._wake_up, self._take_wake_up)
        self._loader = WorkThread("loads", self._wake)
        self._jpegs = Jpegs(settings.cuda, self._shared, self._journal[SLOTS:], self._wake)
        # Loads and unloads, in the order in which they get the loader.
        self._chores: deque[Callable[[], None]] = deque()
        self._retiring: set[int] = set()
        # The oldest first.
        self._engines: dict[Port, ReadyEngine] = {}
        # Those with something to do, in the order of their turns.
        self._stirred: dict[Port, None] = {}
        self._was_idle = True

    def run(self) -> None:
        """Serves until the supervisor ends the process."""
        next_beat, awake_until, is_busy = 0.0, 0.0, False
        while True:
            now = time.monotonic()
            if now >= next_beat:
                next_beat = now + HEARTBEAT_SECONDS
                self._beat(now)
            if is_busy:
                self._poller.poll(_NAP_SECONDS if self._waits_long_for_gpu(now) else 0)
            else:
                self._poller.poll(0 if now < awake_until else next_beat - now)
            is_busy = False
            self._jpegs.advance()
            for port in list(self._stirred):
                self._was_idle = False
                if port.advance():
                    is_busy = True
                elif port.scheduler.is_idle():
                    del self._stirred[port]
                    # Also after an empty message, which tells that a request is on its way.
                    awake_until = time.monotonic() + self._busy_poll
                    if port.slot in self._retiring and not port.clients:
                        self._unload(port)

    def _waits_long_for_gpu(self, now: float) -> bool:
        return isinstance(self._memory, GpuMemory) and all(
            port.scheduler.lane_seconds(now) > _SPIN_SECONDS for port in self._stirred
        )

    def _beat(self, now: float) -> None:
        for port in self._stirred:
            scheduler = port.scheduler
            if scheduler.is_stuck(now):
                raise self._stuck([port.slot], "a run that nobody waits for cannot be stopped")
            if scheduler.busy_seconds(now) > self._settings.batch_timeout_seconds:
                raise self._stuck([port.slot], "a run has passed ENGINESMITH_BATCH_TIMEOUT_SECONDS")
        if self._loader.since and now - self._loader.since > self._settings.load_timeout_seconds:
            raise Stuck("a load has passed ENGINESMITH_LOAD_TIMEOUT_SECONDS")
        if self._jpegs.busy_seconds(now) > self._settings.batch_timeout_seconds:
            reason = "the decoding of a JPEG has passed ENGINESMITH_BATCH_TIMEOUT_SECONDS"
            raise self._stuck(range(SLOTS, len(self._journal)), reason)
        for port in self._engines:
            port.sequences.expire()
        if isinstance(self._memory, HostMemory):
            self._memory.tidy(self._was_idle)
        elif self._loader.since is None and self._memory.needs_refresh(now):
            self._loader.start(self._memory.refresh, lambda get_result: get_result())
        self._was_idle = True
        self._tell(Alive(self._memory_bytes()))

    def _stuck(self, blamed: Container[int], reason: str) -> Stuck:
        """Clears the journal's other places, as their engines only happen to run."""
        for place in range(len(self._journal)):
            self._journal[place] *= place in blamed
        return Stuck(reason)

    def _read_orders(self, _events: int) -> None:
        if not (data := self._control.recv(2**20)):
            raise EOFError
        for order in self._orders.feed(data):
            if isinstance(order, Load):
                self._retiring.discard(order.slot)
                self._chores.append(partial(self._load, order))
            else:
                self._retiring.add(order.slot)
                self._stir_retiring()
        self._advance_chores()

    def _take_wake_up(self, _events: int) -> None:
        os.eventfd_read(self._wake_up)
        self._advance_chores()

    def _advance_chores(self) -> None:
        while self._loader.is_free() and self._chores:
            self._chores.popleft()()

    def _load(self, task: Load) -> None:
        self._journal[task.slot] = SEVERAL
        work = partial(load, task, self._memory, self._is_shared)
        if self._engines:
            self._loader.start(work, partial(self._serve, task))
        else:  # It holds up no request, and a load that hangs stops the heartbeat.
            self._serve(task, work)
            gc.freeze()  # Or a full collection would pause a batch for tens of milliseconds.

    def _serve(self, task: Load, get_engine: Callable[[], ReadyEngine | LoadFailed]) -> None:
        ready = get_engine()
        self._journal[task.slot] = IDLE
        if isinstance(ready, LoadFailed):
            self._tell(ready)
            return
        outlet = Outlet(self._shared, self._settings.max_reply_bytes)
        note = partial(self._journal.__setitem__, task.slot)
        common = (ready.engine, task.signature, outlet, note, self._wake)
        scheduler = (
            GpuScheduler(*common, ready.warm)
            if ready.warm
            else CpuScheduler(*common, self._interrupter)
        )
        if ready.warm and task.signature.images and self._settings.gpu_jpeg:
            self._jpegs.open()
        port = Port(
            task, self._settings, scheduler, self._jpegs, self._shared, self._poller, self._stirred
        )
        self._engines[port] = ready
        size, timings = self._memory_bytes()[task.slot], ready.warm.timings() if ready.warm else []
        self._tell(Loaded(task.slot, size, timings, ready.verification))
        self._stir_retiring()

    def _stir_retiring(self) -> None:
        for port in self._engines:
            if port.slot in self._retiring:
                port.stir()

    def _unload(self, port: Port) -> None:
        port.close()
        self._engines[port].engine.save_cache()
        self._retiring.remove(port.slot)
        if not self._is_shared:  # The end of the process frees everything.
            self._tell(Unloaded(port.slot))
            return
        del self._engines[port], port.scheduler
        if isinstance(self._memory, HostMemory):
            self._memory.trim()
            self._tell(Unloaded(port.slot))
        else:
            self._chores.append(partial(self._close, port.slot, self._memory))
            self._advance_chores()

    def _close(self, slot: int, memory: GpuMemory) -> None:
        """Closes an engine on the loader's thread.

        Freeing GPU memory waits for the runs of all engines.
        """

        def follow(get_result: Callable[[], None]) -> None:
            get_result()
            self._journal[slot] = IDLE
            self._tell(Unloaded(slot))

        self._journal[slot] = SEVERAL
        self._loader.start(partial(memory.close, slot), follow)

    def _memory_bytes(self) -> dict[int, int]:
        if isinstance(self._memory, GpuMemory):
            return {port.slot: self._memory.by_slot[port.slot] for port in self._engines}
        sizes = {port.slot: ready.host_bytes for port, ready in self._engines.items()}
        return self._memory.by_slot(sizes)

    def _tell(self, message: FromRunner) -> None:
        with suppress(ConnectionError):
            self._control.sendall(frame(message))
