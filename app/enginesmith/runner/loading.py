"""Loads one engine into a runner, verifies it and warms it."""

import hashlib
import logging
from collections.abc import Callable
from dataclasses import dataclass

from enginesmith.backends import load_engine
from enginesmith.backends.interface import DeviceError, Engine, LoadError, RunError
from enginesmith.core.findings import Verification
from enginesmith.core.tensors import Array
from enginesmith.ipc.runner_messages import Load, LoadFailed
from enginesmith.runner.memory import GpuMemory, HostMemory
from enginesmith.runner.warmup import WarmLadder
from enginesmith.verification.engine import verify_engine
from enginesmith.verification.lanes import LaneMismatch

log = logging.getLogger(__name__)


@dataclass
class ReadyEngine:
    engine: Engine
    # On a GPU.
    warm: WarmLadder | None
    verification: Verification | None
    memory_bytes: Callable[[], int]


def load(task: Load, shared: Array, host: HostMemory | None) -> ReadyEngine | LoadFailed:
    """`host` is None on a GPU."""
    try:
        with task.engine.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != task.engine_sha256:
                reason = "Its stored engine is corrupt: the SHA-256 has changed."
                return LoadFailed(task.slot, reason, damaged=True)
        return _load(task, shared, host)
    except LaneMismatch as error:
        return LoadFailed(task.slot, f"It failed verification: {error}")
    except (LoadError, RunError, DeviceError, MemoryError) as error:
        return LoadFailed(task.slot, f"It cannot be loaded: {error}")
    except Exception as error:
        log.exception("An engine could not be loaded")
        return LoadFailed(task.slot, f"It cannot be loaded: {error!r:.300}")


def _load(task: Load, shared: Array, host: HostMemory | None) -> ReadyEngine | LoadFailed:
    before = host.trim() if host else 0
    engine = load_engine(task.backend, task.engine, task.signature, task.config)
    verification = None
    if task.reference and task.awaits_verification:
        verification = verify_engine(engine, task.signature, task.reference)
        if verification.passed is False:
            reason = f"It failed verification: {verification.reason}"
            return LoadFailed(task.slot, reason, verification=verification)
    if host:
        size = max(host.trim() - before, task.engine.stat().st_size)
        return ReadyEngine(engine, None, verification, lambda: size)

    try:
        engine.share(shared.ctypes.data, shared.size)
    except (DeviceError, MemoryError) as error:
        log.warning("Shared memory cannot be pinned, so copies will be slower: %s", error)
    memory = GpuMemory(engine, task.config.cuda)
    warm = WarmLadder(engine, task.signature, task.ladder_bytes, task.reference, memory.measure)
    warm.fill()
    engine.save_cache()
    memory.follow()
    return ReadyEngine(engine, warm, verification, memory.size)
