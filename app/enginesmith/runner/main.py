"""The process that holds one engine: it loads, verifies and warms it, then serves."""

import gc
import hashlib
import logging
import mmap
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import psutil

from enginesmith.backends import load_engine
from enginesmith.backends.cuda import open_cuda
from enginesmith.backends.cuda.usage import ProcessMemory
from enginesmith.backends.interface import DeviceError, Engine, LoadError, RunError
from enginesmith.core.findings import Verification
from enginesmith.ipc.runner_messages import Alive, LoadFailed, RunnerTask, Verified
from enginesmith.runner.loop import RunnerLoop
from enginesmith.runner.warmup import WarmLadder
from enginesmith.system.frames import frame
from enginesmith.system.logs import configure_logging
from enginesmith.system.processes import begin_child, keep_freed_memory
from enginesmith.verification.engine import verify_engine
from enginesmith.verification.lanes import LaneMismatch

log = logging.getLogger("enginesmith.runner.main")

_MEASURING_SECONDS = 2.0


class Runner:
    def __init__(self, task: RunnerTask) -> None:
        self._task = task
        self._control = socket.socket(fileno=task.control_fd)
        self._process = psutil.Process()
        self._loaded = False
        self._measure: Callable[[], int | None] = lambda: None
        self._gpu_bytes: int | None = None

    def run(self) -> None:
        task = self._task
        with task.engine.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != task.engine_sha256:
                self._tell(
                    LoadFailed("Its stored engine is corrupt: the SHA-256 has changed.", True)
                )
                return
        shared = np.frombuffer(mmap.mmap(task.shared_memory_fd, 0), np.uint8)
        try:
            engine = load_engine(task.backend, task.engine, task.signature, task.config)
            verification = self._verify(engine)
            if verification and verification.passed is False:
                self._tell(Verified(verification))
                self._tell(LoadFailed(f"It failed verification: {verification.reason}"))
                return
            try:
                engine.share(shared.ctypes.data, shared.size)
            except (DeviceError, MemoryError) as error:
                log.warning("Shared memory cannot be pinned, so copies will be slower: %s", error)
            if task.config.gpu:
                self._measure = ProcessMemory(open_cuda(task.config.cuda)).measure
            warm = WarmLadder(
                engine, task.signature, task.ladder_bytes, task.reference, self._measure
            )
            warm.fill()
        except LaneMismatch as error:
            self._tell(LoadFailed(f"It failed verification: {error}"))
            return
        except (LoadError, RunError, DeviceError, MemoryError) as error:
            self._tell(LoadFailed(f"It cannot be loaded: {error}"))
            return
        if verification:
            self._tell(Verified(verification))
        engine.save_cache()
        loop = RunnerLoop(task, engine, warm, shared, self._control)
        self._loaded = True
        self._gpu_bytes = self._measure()
        if self._gpu_bytes:
            threading.Thread(target=self._follow_gpu_memory, daemon=True).start()
        gc.freeze()  # Or a full collection would pause a batch for tens of milliseconds.
        self._tell(Alive(self._memory_bytes(engine), warm.timings()))
        loop.run(lambda: self._tell(Alive(self._memory_bytes(engine))))
        engine.save_cache()

    def report_crash(self, error: Exception) -> None:
        """Once it has served, a crash is mended by a restart, and is no failure to load."""
        if not self._loaded:
            self._tell(LoadFailed(f"It cannot be loaded: {error!r:.300}"))

    def _verify(self, engine: Engine) -> Verification | None:
        task = self._task
        if task.reference is None or not task.awaits_verification:
            return None
        return verify_engine(engine, task.signature, task.reference)

    def _follow_gpu_memory(self) -> None:
        """On a thread, as the driver can take milliseconds to answer."""
        while True:
            time.sleep(_MEASURING_SECONDS)
            self._gpu_bytes = self._measure()

    def _memory_bytes(self, engine: Engine) -> int:
        if self._task.config.gpu:
            return self._gpu_bytes or engine.device_bytes()
        memory = self._process.memory_info()
        return int(memory.rss - memory.shared)

    def _tell(self, message: Alive | Verified | LoadFailed) -> None:
        with suppress(ConnectionError):
            self._control.sendall(frame(message))


def main() -> None:
    task = begin_child(RunnerTask)
    configure_logging(task.settings, f"runner {task.name}")
    keep_freed_memory()
    status, runner = 1, Runner(task)
    try:
        runner.run()
        status = 0
    except DeviceError as error:
        log.error("CUDA failed with %s, which may last until this process ends", error)
    except Exception as error:
        log.exception("The runner failed")
        runner.report_crash(error)
    # Native objects may crash when the interpreter frees them in its own order.
    os._exit(status)


if __name__ == "__main__":
    main()
