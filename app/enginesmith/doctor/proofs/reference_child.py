"""Runs graphs exactly as they are written, for `reference.Reference`."""

import functools
import os
import threading
import time
from pathlib import Path

import onnxruntime as ort

from enginesmith.backends.interface import OutOfMemory, run_error
from enginesmith.backends.onnxruntime import Session, session_options
from enginesmith.doctor.proofs.reference import (
    RAN_AWAY,
    ReferenceResult,
    ReferenceRun,
    pack,
    unpack,
)
from enginesmith.system.children import Parent
from enginesmith.system.memory_cap import cap_memory

# Each thread's stack counts against the cap on memory.
_MAX_THREADS = 16
_POLL_SECONDS = 0.05


# The original, and the rewrite that is being compared with it.
@functools.lru_cache(maxsize=2)
def _session(model: Path, modified: int) -> Session:
    options = session_options(as_written=True)
    options.intra_op_num_threads = min(options.intra_op_num_threads, _MAX_THREADS)
    return Session(model, options)


def _watch(run: ReferenceRun, options: ort.RunOptions, clock: int, ended: threading.Event) -> None:
    """Stops the run at its limits. `clock` gives the CPU time of the thread that runs it."""
    deadline, before = time.monotonic() + run.seconds, time.clock_gettime(clock)
    while not ended.wait(_POLL_SECONDS):
        share = (time.clock_gettime(clock) - before) / run.cpu_seconds if run.cpu_seconds else 0
        if share > 2:
            os._exit(RAN_AWAY)  # ONNX Runtime stops only between two nodes.
        if share > 1 or time.monotonic() > deadline:
            options.terminate = True


def answer(run: ReferenceRun) -> ReferenceResult:
    cap_memory(run.memory_bytes)
    options = ort.RunOptions()
    ended = threading.Event()
    clock = time.pthread_getcpuclockid(threading.get_ident())
    try:
        session = _session(run.model, run.model.stat().st_mtime_ns)
        if run.inputs is None:
            return ReferenceResult()
        threading.Thread(target=_watch, args=(run, options, clock, ended)).start()
        return ReferenceResult(pack(session.run(unpack(run.inputs), options)))
    except Exception as error:  # Its exceptions share no other base.
        if options.terminate:
            return ReferenceResult(passed_limit="time")
        if isinstance(run_error(error), OutOfMemory):
            return ReferenceResult(passed_limit="memory")
        return ReferenceResult(error=str(error).replace(str(run.model), "the model"))
    finally:
        ended.set()


def main() -> None:
    parent = Parent(None)
    for run in parent.requests(ReferenceRun):
        parent.send(answer(run))
