"""One pool for the working memory of all ONNX Runtime engines in a runner on the CPU.

A session's own pool has no limit, and keeps the most that any run has needed.
"""

from typing import Any

import numpy as np
import onnxruntime as ort

_NOTHING = '<ir_version: 8, opset_import: ["": 17]> g (float[n] x) => (float[n] y) { y = Neg(x) }'
_EXTEND_BY_REQUEST = 1

# The pool shrinks only at the end of a run, so this session has a run that does nothing.
_idler: Any = None


def open_arena(limit: int) -> None:
    """Opens one pool of memory for the sessions that are opened afterwards, with `use_arena`."""
    global _idler
    cpu = ort.OrtMemoryInfo(
        "Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT
    )
    settings = ort.OrtArenaCfg({"max_mem": limit, "arena_extend_strategy": _EXTEND_BY_REQUEST})
    ort.create_and_register_allocator(cpu, settings)
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    use_arena(options)
    import onnx.parser  # Of those that import this module, only a CPU's runner needs it.

    model = onnx.parser.parse_model(_NOTHING).SerializeToString()
    _idler = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    # The pool never frees its first block, which this makes a tiny one.
    _idler.run(None, {"x": np.zeros(1, np.float32)})


def use_arena(options: Any) -> None:
    options.add_session_config_entry("session.use_env_allocators", "1")
    # A plan of memory takes one more block, beside those of the first run.
    options.enable_mem_pattern = False
    # Weights would keep whichever of its blocks they were put in.
    options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")


def shrink_arena() -> bool:
    """Frees what no run is using. Returns False if this process has no such pool."""
    if _idler:
        options = ort.RunOptions()
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        # Empty, as even one value would keep the block that it is put in.
        _idler.run(None, {"x": np.zeros(0, np.float32)}, options)
    return bool(_idler)
