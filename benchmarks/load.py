"""Drives any server with the load generator of `enginesmith bench`, from several processes."""

import asyncio
import gc
import multiprocessing
import random
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain

import numpy as np
import psutil
import uvloop

from enginesmith.cli.load_generator import Load, generate


@dataclass(frozen=True)
class Measurement:
    connections: int
    requests: int
    failures: int
    per_second: float
    p50_ms: float
    p99_ms: float
    max_ms: float
    # Of the server's whole process tree.
    cpu_us: float


def http_request(path, body, headers):
    lines = [f"POST {path} HTTP/1.1", "Host: localhost", f"Content-Length: {len(body)}"]
    lines += [f"{name}: {value}" for name, value in headers.items()]
    return "\r\n".join([*lines, "", ""]).encode() + body


def _client(seed, sender, load, connections, ramp):
    async def open_in_turn():
        async def one(index):
            await asyncio.sleep(load.start + ramp * index / connections - time.monotonic())
            return await generate(load, 1)

        return list(chain(*await asyncio.gather(*map(one, range(connections)))))

    gc.freeze()  # A collection of the parent's objects would count as the server's latency.
    random.seed(seed)
    sender.send(uvloop.run(open_in_turn() if ramp else generate(load, connections)))


def _cpu_seconds(processes):
    seconds = {}
    for process in processes:
        with suppress(psutil.NoSuchProcess):  # A build's children come and go.
            seconds[process.pid] = sum(process.cpu_times()[:2])
    return seconds


def measure(
    server, requests, connections, seconds, *, processes=1, warm_up=0.5, rate=None, ramp=False
):
    """Runs a closed loop or, with `rate` requests a second, random arrivals at that mean.

    With `ramp`, connections open one by one during the warm-up. Triton gives a new connection to
    any thread that is idle, so those that open before the load can all land on one.
    """
    processes = min(processes, connections)
    begin = time.monotonic() + 0.15 + connections / 2000
    window = (begin + warm_up, begin + warm_up + seconds)
    interval = connections / rate if rate else 0.0
    load = Load("127.0.0.1", server.port, requests, begin, window[1], interval)
    context, clients = multiprocessing.get_context("fork"), []
    for index in range(processes):
        receiver, sender = context.Pipe(duplex=False)
        share = len(range(index, connections, processes))
        arguments = (index, sender, load, share, 0.8 * warm_up * ramp)
        clients.append((context.Process(target=_client, args=arguments, daemon=True), receiver))
        clients[-1][0].start()
        sender.close()
    tree, cpu = server.processes(), []
    for moment in window:
        time.sleep(max(moment - time.monotonic(), 0))
        cpu.append(_cpu_seconds(tree))
    used = sum(seconds - cpu[0][pid] for pid, seconds in cpu[1].items())
    results = [
        (ended, ended - sent, error_code is None)
        for _, receiver in clients
        for sent, ended, error_code in receiver.recv()
        if error_code == "connection_lost" or (ended >= window[0] and sent < window[1])
    ]
    for process, _ in clients:
        process.join()

    ended, latencies, succeeded = map(np.array, zip(*results, strict=True))
    in_window = max(int((succeeded & (ended <= window[1])).sum()), 1)
    p50, p99, slowest = np.percentile(latencies * 1000, [50, 99, 100]).round(3).tolist()
    return Measurement(
        connections=connections,
        requests=len(results),
        failures=int((~succeeded).sum()),
        per_second=round(in_window / seconds, 1),
        p50_ms=p50,
        p99_ms=p99,
        max_ms=slowest,
        cpu_us=round(used / in_window * 1e6, 1),
    )
