"""Runs graphs exactly as they are written, for `reference.Reference`."""

import functools
import os
import re
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import onnxruntime as ort

from enginesmith.backends.onnxruntime import open_session, run_session, session_options
from enginesmith.core.tensors import DTYPES
from enginesmith.doctor.proofs.reference import ReferenceResult, ReferenceRun
from enginesmith.system.memory_cap import cap_memory
from enginesmith.system.processes import begin_child

# Each thread's stack counts against the cap on memory.
_MAX_THREADS = 16
_NUMPY_NAMES = {"float": "float32", "double": "float64"}
_OUT_OF_MEMORY = re.compile("bad_alloc|Failed to allocate|Could not allocate")


# The original, and the rewrite that is being compared with it.
@functools.lru_cache(maxsize=2)
def _session(model: Path, modified: int) -> Any:
    options = session_options()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = False
    options.intra_op_num_threads = min(len(os.sched_getaffinity(0)), _MAX_THREADS)
    return open_session(model, options)


def answer(request: ReferenceRun) -> ReferenceResult:
    cap_memory(request.memory_bytes)
    try:
        session = _session(request.model, request.model.stat().st_mtime_ns)
        if request.inputs is None:
            return ReferenceResult()
        # A repair may have widened the types at the graph's edges.
        feeds = {
            tensor.name: request.inputs[tensor.name].astype(_dtype(tensor), copy=False)
            for tensor in session.get_inputs()
        }
        outputs = session.get_outputs()
        names = [tensor.name for tensor in outputs]
        bf16 = any(_dtype(tensor) == DTYPES["BF16"] for tensor in (*session.get_inputs(), *outputs))
        return ReferenceResult(
            dict(zip(names, run_session(session, names, feeds, bf16), strict=True))
        )
    except Exception as error:  # Its exceptions share no other base.
        text = str(error).replace(str(request.model), "the model")
        short = isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(text))
        return ReferenceResult(error=text, out_of_memory=short)


def _dtype(tensor: Any) -> str:
    name: str = tensor.type.removeprefix("tensor(").removesuffix(")")
    return _NUMPY_NAMES.get(name, name)


def main() -> None:
    with Connection(begin_child(int)) as connection:
        while True:
            try:
                request = connection.recv()
            except EOFError:
                return
            connection.send(answer(request))


if __name__ == "__main__":
    main()
