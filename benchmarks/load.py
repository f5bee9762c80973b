"""The one client that drives every server: it replays ready-made requests and times each."""

import asyncio
import multiprocessing
import random
import time
from contextlib import suppress
from dataclasses import dataclass

import httptools
import numpy as np
import psutil
import uvloop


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


class _Connection(asyncio.Protocol):
    """Sends its next request when the last is answered or, if paced, when that is due."""

    def __init__(self, requests, window, interval, results):
        self._requests = requests
        self._start, self._end = window
        self._interval = interval
        self._results = results
        self._parser = httptools.HttpResponseParser(self)
        self._due = None
        self.finished = asyncio.get_running_loop().create_future()

    def connection_made(self, transport):
        self._transport = transport

    def send(self):
        self._sent = time.monotonic()
        self._due = self._due or self._sent
        self._transport.write(random.choice(self._requests))

    def data_received(self, data):
        self._parser.feed_data(data)

    def on_message_complete(self):
        now = time.monotonic()
        if now >= self._start and self._sent < self._end:
            self._results.append((now, now - self._sent, self._parser.get_status_code() == 200))
        if now >= self._end:
            self._transport.close()
        elif self._interval:
            self._due += random.expovariate(1 / self._interval)
            asyncio.get_running_loop().call_later(min(self._due, self._end) - now, self.send)
        else:
            self.send()

    def connection_lost(self, error):
        if time.monotonic() < self._end:
            self._results.append((time.monotonic(), 0.0, False))
        self.finished.set_result(None)


async def _drive(port, requests, connections, begin, window, interval):
    loop, results, opened = asyncio.get_running_loop(), [], []
    for _ in range(connections):
        connection = _Connection(requests, window, interval, results)
        await loop.create_connection(lambda made=connection: made, "127.0.0.1", port)
        opened.append(connection)
    for connection in opened:
        loop.call_later(begin - time.monotonic() + random.random() * interval, connection.send)
    patience = window[1] - time.monotonic() + 60
    _, stuck = await asyncio.wait([c.finished for c in opened], timeout=patience)
    return results + [(window[1], patience, False)] * len(stuck)


def _client(seed, sender, *arguments):
    random.seed(seed)
    sender.send(uvloop.run(_drive(*arguments)))


def _cpu_seconds(processes):
    seconds = {}
    for process in processes:
        with suppress(psutil.NoSuchProcess):  # A build's children come and go.
            seconds[process.pid] = sum(process.cpu_times()[:2])
    return seconds


def measure(server, requests, connections, seconds, *, processes=1, warm_up=0.5, rate=None):
    """Closed loop or, with `rate` requests a second, random arrivals at that mean."""
    processes = min(processes, connections)
    begin = time.monotonic() + 0.15 + connections / 2000
    window = (begin + warm_up, begin + warm_up + seconds)
    interval = connections / rate if rate else 0.0
    context, clients = multiprocessing.get_context("fork"), []
    for index in range(processes):
        receiver, sender = context.Pipe(duplex=False)
        share = len(range(index, connections, processes))
        arguments = (index, sender, server.port, requests, share, begin, window, interval)
        clients.append((context.Process(target=_client, args=arguments, daemon=True), receiver))
        clients[-1][0].start()
        sender.close()
    tree, cpu = server.processes(), []
    for moment in window:
        time.sleep(max(moment - time.monotonic(), 0))
        cpu.append(_cpu_seconds(tree))
    used = sum(seconds - cpu[0][pid] for pid, seconds in cpu[1].items())
    results = [result for _, receiver in clients for result in receiver.recv()]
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
