"""Loads one engine into a runner, verifies it and warms it."""

import hashlib
import logging
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from enginesmith.backends import load_engine
from enginesmith.backends.interface import DeviceError, Engine, LoadError, RunError
from enginesmith.core.findings import Verification
from enginesmith.core.signature import Signature
from enginesmith.ipc.runner_messages import Load, LoadFailed
from enginesmith.runner.memory import GpuMemory, HostMemory
from enginesmith.runner.warmup import WarmLadder
from enginesmith.verification.engine import verify_engine
from enginesmith.verification.lanes import LaneMismatch

log = logging.getLogger(__name__)


@dataclass
class ReadyEngine:
    engine: Engine
    verification: Verification | None
    # On a GPU.
    warm: WarmLadder | None = None
    # On the CPU.
    host_bytes: int = 0


def load(task: Load, memory: HostMemory | GpuMemory, is_shared: bool) -> ReadyEngine | LoadFailed:
    if isinstance(memory, HostMemory):
        return _try_load(task, memory, is_shared)
    memory.shortage = None
    result = _try_load(task, memory, is_shared)
    if isinstance(result, LoadFailed) and memory.shortage:
        # Without its verification, which would be stored, and bar the engine for good.
        return LoadFailed(task.slot, result.reason, shortage=memory.shortage)
    return result


def _try_load(
    task: Load, memory: HostMemory | GpuMemory, is_shared: bool
) -> ReadyEngine | LoadFailed:
    try:
        with task.engine.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != task.engine_sha256:
                reason = "Its stored engine is corrupt: the SHA-256 has changed."
                return LoadFailed(task.slot, reason, damaged=True)
        return _load(task, memory)
    except LaneMismatch as error:
        return LoadFailed(task.slot, f"It failed verification: {error}")
    except (LoadError, RunError, DeviceError, MemoryError) as error:
        if isinstance(error, DeviceError) and is_shared:
            raise  # Or the next request for another engine would meet it, and be blamed.
        return LoadFailed(task.slot, f"It cannot be loaded: {error}")
    except Exception as error:
        log.exception("An engine could not be loaded")
        return LoadFailed(task.slot, f"It cannot be loaded: {error!r:.300}")


def verify_first_load(engine: Engine, signature: Signature, reference: Path) -> Verification:
    """Does what the engine's build could not, for want of a GPU."""
    # Most runners never need the tasks' code.
    from enginesmith.examples.guard import verify_kept_examples

    of_graph = verify_engine(engine, signature, reference)
    if of_graph.passed is False:
        return of_graph
    return verify_kept_examples(engine, signature, reference, of_graph)


def _load(task: Load, memory: HostMemory | GpuMemory) -> ReadyEngine | LoadFailed:
    before = memory.trim() if isinstance(memory, HostMemory) else memory.measure()
    engine = load_engine(task.backend, task.engine, task.signature, task.config)
    with ExitStack() as on_failure:
        on_failure.callback(engine.close)
        verification = None
        if task.reference and task.awaits_verification:
            verification = verify_first_load(engine, task.signature, task.reference)
            if verification.passed is False:
                reason = f"It failed verification: {verification.reason}"
                return LoadFailed(task.slot, reason, verification=verification)
        ready = ReadyEngine(engine, verification)
        if isinstance(memory, HostMemory):
            ready.host_bytes = max(memory.trim() - (before or 0), task.engine.stat().st_size)
        else:
            cap, measure = task.ladder_bytes, memory.measure
            ready.warm = WarmLadder(engine, task.signature, cap, task.reference, measure)
            ready.warm.fill()
            engine.save_cache()
            memory.add(task.slot, engine, before)
        on_failure.pop_all()
    return ready
