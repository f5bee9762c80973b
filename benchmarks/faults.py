"""Seeded faults under load, and what was lost, stuck or misdelivered."""

import argparse
import itertools
import json
import random
import socket
import sys
import tempfile
import threading
import time
from collections import Counter, deque
from contextlib import suppress
from pathlib import Path

import httpx
import numpy as np
import psutil

from benchmarks.load import http_request
from benchmarks.servers import Enginesmith
from benchmarks.wire import Binary
from tests.support import hostile, models
from tests.support.operations import NO_GPU
from tests.support.service import eventually

# Past the service's own deadline, so only a request that is stuck meets it.
PATIENCE = 75
PLAIN = {"Accept-Encoding": "identity"}
# By model: its factor, and its width. Wide tensors travel through shared memory.
STEADY = {"a": (2, 4), "b": (3, 4), "wide": (5, 20_000)}


class Clients:
    """No two requests hold the same values, so an answer for another one shows."""

    def __init__(self, service, count):
        self.outcomes, self.slowest = Counter(), 0.0
        self._service, self._numbers = service, itertools.count(1)
        self._stopping, self._lock = threading.Event(), threading.Lock()
        self._threads = [threading.Thread(target=self._ask) for _ in range(count)]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        for thread in self._threads:
            thread.join()

    def _ask(self):
        with self._service.client(timeout=PATIENCE) as client:
            while not self._stopping.wait(0.03):
                number, started = next(self._numbers), time.monotonic()
                name, (factor, width) = list(STEADY.items())[number % len(STEADY)]
                x = np.full((1 + number % 5, width), number, np.float32)
                x[:, 0] = range(len(x))
                wire = Binary(name, "y")
                path, body, headers = wire.encode({"x": x})
                try:
                    reply = client.post(path, content=body, headers=headers | PLAIN)
                except httpx.TransportError as error:
                    is_stuck = isinstance(error, httpx.TimeoutException)
                    outcome = "stuck" if is_stuck else "disconnected"
                else:
                    outcome = reply.json()["code"] if reply.is_error else "misdelivered"
                    if reply.is_success and np.array_equal(wire.decode(reply), factor * x.ravel()):
                        outcome = "right"
                with self._lock:
                    self.outcomes[outcome] += 1
                    self.slowest = max(self.slowest, time.monotonic() - started)


class Faults:
    def __init__(self, service, chance):
        self.service, self.chance = service, chance
        self.stalled = deque()
        self.acknowledged = []

    def kill_an_api_process(self):
        self.chance.choice(self.service.children("api.main")).kill()

    def kill_a_runner(self):
        self.chance.choice(self.service.children("runner.main")).kill()

    def pause_a_process(self):
        process = self.chance.choice(self.service.children(".main"))
        process.suspend()
        time.sleep(self.chance.random() / 2)
        process.resume()

    def crash_a_runner(self):
        return self.service.infer("divide", hostile.FATAL_DIVISION).status_code

    def loop_for_ever(self):
        return self.service.infer("loop", hostile.ENDLESS, timeout_ms=200).status_code

    def need_too_much_memory(self):
        return self.service.infer("hog", {"size": [20_000, 20_000]}).status_code

    def hang_up(self):
        for _ in range(10):
            request = self._request(self.chance.choice(list(STEADY)), self.chance.randint(1, 70))
            length = self.chance.choice([len(request), self.chance.randrange(len(request))])
            self._send(request[:length]).close()

    def stop_reading(self):
        self.stalled.append(self._send(self._request("wide", 100)))
        if len(self.stalled) > 8:
            self.stalled.popleft().close()

    def unload(self):
        path = f"/v2/repository/models/{self._any_model()}/unload"
        return self.service.http.post(path).status_code

    def rebuild(self):
        name = self._any_model()
        reply = self.service.http.post(f"/models/{name}/versions/1/builds")
        self.acknowledged += [reply.json()["build"]["id"]] if reply.is_success else []
        return reply.status_code

    def move_a_model(self):
        changes = {
            "replicas": self.chance.choice([1, 1, 2]),
            "isolated": self.chance.random() < 0.2,
        }
        return self.service.http.patch(f"/models/{self._any_model()}", json=changes).status_code

    def _any_model(self):
        return self.chance.choice(list(STEADY))

    def _request(self, name, rows):
        x = np.full((rows, STEADY[name][1]), -1, np.float32)
        return http_request(*Binary(name, "y").encode({"x": x}))

    def _send(self, data):
        connection = socket.create_connection(("127.0.0.1", self.service.port), PATIENCE)
        with suppress(ConnectionError):
            connection.sendall(data)
        return connection


# Kills are rare, as each in quick succession doubles the wait before the next start.
WEIGHTS = {
    Faults.kill_an_api_process: 2,
    Faults.kill_a_runner: 3,
    Faults.pause_a_process: 12,
    Faults.crash_a_runner: 6,
    Faults.loop_for_ever: 14,
    Faults.need_too_much_memory: 12,
    Faults.hang_up: 20,
    Faults.stop_reading: 12,
    Faults.unload: 9,
    Faults.rebuild: 5,
    Faults.move_a_model: 5,
}


def run(folder, count, seed):
    chance, caused = random.Random(seed), Counter()
    with Enginesmith(folder, workers=2, run_memory_mb=512, environment=NO_GPU) as service:
        for name, (factor, width) in STEADY.items():
            service.deploy(models.scale(factor, f"N, {width}"), name=name)
        for name in ("divide", "loop", "hog"):
            service.deploy(getattr(hostile, name)(), name=name)
        faults, started = Faults(service, chance), time.monotonic()
        with Clients(service, 8) as clients:
            for fault in chance.choices(list(WEIGHTS), list(WEIGHTS.values()), k=count):
                try:
                    result = fault(faults)
                except (httpx.TransportError, psutil.NoSuchProcess, IndexError):
                    result = "met a process that had ended"
                caused[" ".join(map(str, filter(None, (fault.__name__, result))))] += 1
                time.sleep(chance.random() / 5)
        for connection in faults.stalled:
            connection.close()
        builds = Counter(service.finished(build)["state"] for build in faults.acknowledged)
        for name, (_, width) in STEADY.items():
            eventually(lambda n=name, w=width: service.infer(n, {"x": [[0] * w]}).is_success)
        return {
            "seconds": round(time.monotonic() - started),
            "faults": dict(sorted(caused.items())),
            "requests": clients.outcomes,
            "slowest_seconds": round(clients.slowest, 1),
            "builds": builds,
            "tracebacks": service.log.count("Traceback"),
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.faults")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="enginesmith-faults-") as folder:
        result = run(Path(folder), arguments.count, arguments.seed)
    print(json.dumps(result, indent=1))
    is_harmed = result["requests"]["stuck"] or result["requests"]["misdelivered"]
    sys.exit(bool(is_harmed or result["tracebacks"] or result["builds"].keys() - {"succeeded"}))
