"""Warms a stored build, and gives its lanes as CUDA's own handles, for servers that are not ours.

The model must have one input and one output, each with a fixed size for a row.
"""

from dataclasses import astuple, dataclass
from functools import cache
from pathlib import Path
from unittest.mock import patch

from cuda.bindings import driver

from enginesmith.backends import ladder, load_engine
from enginesmith.backends.interface import BackendConfig
from enginesmith.catalog import Catalog
from enginesmith.runner.warmup import WarmLadder
from enginesmith.system.settings import load_settings


@dataclass(frozen=True)
class RawLane:
    """peers/native_backend.c reads the fields in this order."""

    output_name: str
    context: int
    stream: int
    input_device: int
    input_host: int
    input_row_bytes: int
    output_device: int
    output_host: int
    output_row_bytes: int
    # By their rows, the fewest first.
    graphs: dict[int, int]


def open_lanes(data_dir, build_id, count):
    engine, signature = _load(data_dir, build_id)
    warm = WarmLadder(engine, signature, 2**35)
    with patch.object(ladder, "LANES", count):
        warm.fill()
    # Where two profiles have a batch size, the quicker one comes later, and is kept.
    slowest_first = sorted(warm.seconds, key=warm.seconds.get, reverse=True)
    return [_raw(lane, slowest_first) for lane in warm.lanes]


def write_table(data_dir, build_id, path):
    """Opens one lane, and writes its handles as a line of words."""
    (lane,) = open_lanes(data_dir, build_id, 1)
    *words, graphs = astuple(lane)
    words += [number for pair in graphs.items() for number in pair]
    Path(path).write_text(" ".join(map(str, words)))


@cache
def _load(data_dir, build_id):
    """The cache also keeps the engine alive, and with it the handles of its lanes."""
    settings = load_settings({}, data_dir=data_dir)
    catalog = Catalog(settings)
    build = catalog.builds.get(build_id)
    plan = catalog.blobs.store.local_path(build.artifacts.engine)
    config = BackendConfig.of(settings, gpu=True)
    return load_engine("tensorrt", plan, build.signature, config), build.signature


def _raw(lane, run_shapes):
    by_rows = {s.shapes[0][0]: lane.run_shapes[s] for s in run_shapes if s in lane.run_shapes}
    # A small engine may have no warm shape of one row.
    fewest = by_rows[min(by_rows)]
    ((source, inputs),), ((result, outputs),) = fewest.inputs, fewest.outputs
    return RawLane(
        result.name,
        int(driver.cuCtxGetCurrent()[1]),
        lane.stream,
        source.device,
        source.host,
        inputs[0].nbytes,
        result.device,
        result.host,
        outputs[0].nbytes,
        {rows: int(by_rows[rows].graph._executable) for rows in sorted(by_rows)},
    )
