"""`enginesmith bench`."""

from __future__ import annotations

import re
import time
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from enginesmith.cli.exits import Exit, mistake
from enginesmith.cli.flags import AsJson, ServerFlags, command

if TYPE_CHECKING:
    import httpx

    from enginesmith.core.tensors import Arrays

MOST_CONNECTIONS = 1000

_TARGET = "NAME, NAME:VERSION, or a build's id or its start."
_WARM_UP_SHARE = 0.1
_BUSY_CLIENT = 0.9
_PERCENTILES = {"p50_ms": 50, "p90_ms": 90, "p99_ms": 99}


@command
def bench(
    target: Annotated[str, typer.Argument(help=_TARGET, show_default=False)],
    *,
    concurrency: Annotated[str, typer.Option(help="Requests under way, for each line.")] = "1,8,32",
    seconds: Annotated[float, typer.Option(min=0.1, max=3600, help="For each line.")] = 3,
    batch_size: Annotated[
        int | None,
        typer.Option(min=1, max=2**16, help="Rows in a request.", show_default="the fewest"),
    ] = None,
    sample: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            dir_okay=False,
            help="An .npz of inputs, whose first rows are sent.",
            show_default="generated, at the profile's opt sizes",
        ),
    ] = None,
    as_json: AsJson = False,
    flags: ServerFlags,
) -> None:
    """Measure latency and throughput through HTTP, with binary tensors."""
    from enginesmith.cli.client import CommandClient, model_path, serving_build
    from enginesmith.cli.terminal import err, say, show_json
    from enginesmith.client.tensors import encode_request

    levels, client = _parse_levels(concurrency), CommandClient(flags)
    name, version, build_id = client.find_target(target)
    model = client.get(model_path(name))
    named = [build for build in model["builds"] if build["id"] == build_id]
    build = named[0] if named else serving_build(model, version)
    if version is None and (canary := model.get("canary")):
        mixed = f"The canary, version {canary['version']}, answers {canary['share'] * 100:g}%"
        say(f"{mixed} of these requests. To measure one, name {name}:VERSION.", "yellow", err)
    read = _pipeline_inputs if build.get("pipeline") else _inputs
    arrays, rows = read(build, batch_size, sample)
    parameters = {"binary_data_output": True} | ({"build": build_id} if build_id else {})
    body, headers = encode_request(arrays, {"parameters": parameters})
    path = f"/v2{model_path(name, version)}/infer"
    with client.stream(
        "POST", path, content=body, headers=headers
    ) as first:  # It may have to load.
        first.read()
    lines = []
    for level in levels:
        with err.status(f"Measuring at a concurrency of {level}"):
            _measure(first.request, level, seconds * _WARM_UP_SHARE, rows, flags.cacert)
            lines.append(_measure(first.request, level, seconds, rows, flags.cacert))
    shapes = {name: list(array.shape) for name, array in arrays.items()}
    report = {"model": name, "version": build["version"], "build": build["id"], "shapes": shapes}
    report |= {"batch_size": rows, "results": lines}
    show_json(report) if as_json else _show(report)
    if any(line["failures"] for line in lines):
        raise typer.Exit(Exit.FAILED)


def _parse_levels(text: str) -> list[int]:
    parts = text.replace(",", " ").split()
    levels = [int(part) for part in parts if re.fullmatch(r"[0-9]{1,9}", part)]
    if not parts or len(levels) < len(parts) or not all(0 < n <= MOST_CONNECTIONS for n in levels):
        raise mistake(f"--concurrency takes numbers from 1 to {MOST_CONNECTIONS}, such as 1,8,32.")
    return levels


def _inputs(build: Mapping[str, Any], rows: int | None, sample: Path | None) -> tuple[Arrays, int]:
    import numpy as np

    from enginesmith.client.tensors import as_array, converted
    from enginesmith.core.tensors import DTYPES, is_float

    given = _read_sample(sample, build["inputs"]) if sample else {}
    ranges: Mapping[str, Any] = next(iter(build["profiles"].values()), {})
    generator, arrays, sizes = np.random.default_rng(0), {}, []
    for tensor in (one for one in build["inputs"] if one["name"] in given or not one["optional"]):
        name, dtype, bounds = tensor["name"], DTYPES[tensor["datatype"]], ranges[tensor["name"]]
        shape = bounds["opt"]
        if name in given:
            array = converted(as_array(name, given[name]), tensor["datatype"])
        elif bounds.get("values"):
            array = np.array(shape, dtype).reshape(tensor["shape"])
        elif is_float(dtype) and "mask" not in name.lower():
            array = np.asarray(generator.random(shape, np.float32), dtype)
        else:  # One is a valid token, mask and length.
            array = np.full(shape, "text" if dtype.hasobject else 1, dtype)
        # With no batching, the first axis may still be a batch.
        axis = tensor["batch_axis"] if build["batching"] else 0
        is_free = axis is not None and not bounds.get("values") and bool(shape)
        if is_free and array.ndim > axis and array.shape[axis]:
            sizes.append(rows or max(bounds["min"][axis], 1))
            array = array.take(range(sizes[-1]), axis, mode="wrap")
        arrays[name] = array
    return arrays, sizes[0] if sizes else 1


def _pipeline_inputs(
    build: Mapping[str, Any], rows: int | None, sample: Path | None
) -> tuple[Arrays, int]:
    """Reads the sample as one whole request, as nothing tells which of its axes are rows."""
    from enginesmith.client.tensors import as_array, converted

    if rows or not sample:
        raise mistake("For a pipeline, give one whole request as --sample, and no --batch-size.")
    types = {tensor["name"]: tensor["datatype"] for tensor in build["inputs"]}
    given = _read_sample(sample, build["inputs"]).items()
    return {name: converted(as_array(name, one), types.get(name)) for name, one in given}, 1


def _read_sample(path: Path, inputs: list[Mapping[str, Any]]) -> Arrays:
    from enginesmith.core.defaults import with_lone_array_named
    from enginesmith.doctor.graph.sample_file import read_sample
    from enginesmith.doctor.refusal import Refusal

    try:
        sample = read_sample(path)
    except Refusal as refused:
        raise mistake(str(refused)) from None
    required = [tensor["name"] for tensor in inputs if not tensor["optional"]]
    sample = with_lone_array_named(sample, required)
    if missing := [name for name in required if name not in sample]:
        raise mistake(f"{path} lacks the input '{missing[0]}'. It has {', '.join(sample)}.")
    return sample


def _measure(
    request: httpx.Request, concurrency: int, seconds: float, rows: int, cacert: str
) -> dict[str, Any]:
    """Repeats the request for that long, and gives one line of the report."""
    import asyncio

    import httpx
    import numpy as np

    from enginesmith.cli.load_generator import Load, generate
    from enginesmith.client.connection import trusting

    url = request.url
    fields = b"".join(b"%s: %s\r\n" % header for header in request.headers.raw)
    message = b"POST %s HTTP/1.1\r\n%s\r\n%s" % (url.raw_path, fields, request.content)
    tls = None
    if url.scheme == "https":
        tls = trusting(cacert) if cacert else httpx.create_ssl_context()
    port, start, used = url.port or (443 if tls else 80), time.monotonic(), time.process_time()
    load = Load(url.host, port, [message], start, start + seconds, tls=tls)
    outcomes = asyncio.run(generate(load, concurrency))
    seconds, used = time.monotonic() - start, time.process_time() - used
    times = [one.ended - one.sent for one in outcomes if one.error_code is None]
    return {
        "concurrency": concurrency,
        "requests": len(times),
        "requests_per_second": round(len(times) / seconds, 1),
        "rows_per_second": round(len(times) * rows / seconds, 1),
        **{
            name: round(float(np.percentile(times, share)) * 1000, 3) if times else None
            for name, share in _PERCENTILES.items()
        },
        "failures": dict(Counter(one.error_code for one in outcomes if one.error_code)),
        "client_cpu": round(used / seconds, 2),
    }


def _show(report: Mapping[str, Any]) -> None:
    from enginesmith.cli.terminal import err, say, show_table

    shapes = ", ".join(f"{name} {shape}" for name, shape in report["shapes"].items())
    say(f"{report['model']}:{report['version']} (build {report['build'][:8]}), {shapes}", "bold")
    fields = ("concurrency", "requests_per_second", "rows_per_second", *_PERCENTILES)
    show_table(
        ("CONCURRENCY", "REQUESTS/S", "ROWS/S", "P50 MS", "P90 MS", "P99 MS", "FAILED"),
        [(*(one[f] for f in fields), sum(one["failures"].values())) for one in report["results"]],
    )
    for line in report["results"]:
        place = f"At a concurrency of {line['concurrency']}"
        for code, count in line["failures"].items():
            say(f"{place}, {count} requests failed with {code}.", "red", err)
        if line["client_cpu"] > _BUSY_CLIENT:
            say(f"{place}, this command used a whole core. The server may do more.", "yellow", err)
