"""The most that a stored engine can do: CUDA graphs on two streams, inputs already on the GPU.

python -m benchmarks.bare_engine DATA_DIR BUILD_ID
"""

import json
import os
import sys
import time

from cuda.bindings import driver

from benchmarks.raw_lanes import open_lanes
from enginesmith.backends.cuda.bindings import checked

RUNS = 150

if __name__ == "__main__":
    opened = open_lanes(*sys.argv[1:], count=2)
    for rows in opened[0].graphs:
        lanes, started = [lane for lane in opened if rows in lane.graphs], time.perf_counter()
        for lane in lanes * RUNS:
            checked(driver.cuGraphLaunch(lane.graphs[rows], lane.stream))
        for lane in lanes:
            checked(driver.cuStreamSynchronize(lane.stream))
        per_second = rows * RUNS * len(lanes) / (time.perf_counter() - started)
        print(json.dumps({"batch": rows, "per_second": round(per_second)}), flush=True)
    os._exit(0)
