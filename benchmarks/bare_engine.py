"""The most that a stored engine can do: CUDA graphs on two streams, inputs already on the GPU.

python -m benchmarks.bare_engine DATA_DIR BUILD_ID
"""

import json
import os
import sys
import time

from enginesmith.backends import load_engine
from enginesmith.backends.cuda import open_cuda
from enginesmith.backends.interface import BackendConfig
from enginesmith.catalog import Catalog
from enginesmith.runner.warmup import WarmLadder
from enginesmith.system.settings import load_settings

RUNS = 150

if __name__ == "__main__":
    settings = load_settings({}, data_dir=sys.argv[1])
    catalog, cuda = Catalog(settings), open_cuda("cuda-bindings")
    build = catalog.builds.get(sys.argv[2])
    plan = catalog.blobs.store.local_path(build.artifacts.engine)
    engine = load_engine("tensorrt", plan, build.signature, BackendConfig.of(settings, gpu=True))
    warm = WarmLadder(engine, build.signature, 2**34)
    warm.fill()
    for run_shape in sorted(warm.seconds, key=lambda run_shape: run_shape.shapes[0][0]):
        rows, started = run_shape.shapes[0][0], time.perf_counter()
        for lane in warm.lanes * RUNS:
            lane.run_shapes[run_shape].graph.launch(lane.stream)
        for lane in warm.lanes:
            cuda.wait(lane.stream)
        per_second = rows * RUNS * len(warm.lanes) / (time.perf_counter() - started)
        print(json.dumps({"batch": rows, "per_second": round(per_second)}), flush=True)
    os._exit(0)
