"""Runs graphs exactly as they are written, for `reference.Reference`."""

import functools
import threading
from pathlib import Path

import onnxruntime as ort

from enginesmith.backends.interface import OutOfMemory, run_error
from enginesmith.backends.onnxruntime import Session, session_options
from enginesmith.doctor.proofs.reference import ReferenceResult, ReferenceRun, pack, unpack
from enginesmith.system.children import Parent
from enginesmith.system.memory_cap import cap_memory

# Each thread's stack counts against the cap on memory.
_MAX_THREADS = 16


# The original, and the rewrite that is being compared with it.
@functools.lru_cache(maxsize=2)
def _session(model: Path, modified: int) -> Session:
    options = session_options(as_written=True)
    options.intra_op_num_threads = min(options.intra_op_num_threads, _MAX_THREADS)
    return Session(model, options)


def answer(run: ReferenceRun) -> ReferenceResult:
    cap_memory(run.memory_bytes)
    options = ort.RunOptions()
    alarm = threading.Timer(run.seconds, setattr, (options, "terminate", True))
    try:
        session = _session(run.model, run.model.stat().st_mtime_ns)
        if run.inputs is None:
            return ReferenceResult()
        alarm.start()
        return ReferenceResult(pack(session.run(unpack(run.inputs), options)))
    except Exception as error:  # Its exceptions share no other base.
        if options.terminate:
            return ReferenceResult(passed_limit="time")
        if isinstance(run_error(error), OutOfMemory):
            return ReferenceResult(passed_limit="memory")
        return ReferenceResult(error=str(error).replace(str(run.model), "the model"))
    finally:
        alarm.cancel()


def main() -> None:
    parent = Parent(None)
    for run in parent.requests(ReferenceRun):
        parent.send(answer(run))
