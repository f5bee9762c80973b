"""NVIDIA's own load generator, as a check on ours."""

import csv
import os
import subprocess
import tempfile
import time
from pathlib import Path

from tests.support.service import eventually

WINDOW_MS = 500
_QUIETLY = {
    "stdout": subprocess.DEVNULL,
    # Or its gRPC connections share channels, and few API processes get traffic.
    "env": os.environ | {"TRITON_CLIENT_GRPC_CHANNEL_MAX_SHARE_COUNT": "1"},
}


def perf_analyzer(site_packages, server, model, grpc=False, connections=1):
    """Few connections only: with 64 and images, it was killed within 45 s."""
    with tempfile.NamedTemporaryFile("r", suffix=".csv") as table:
        command = [*_command(site_packages, server, model, grpc, connections), "-f", table.name]
        command += ["--measurement-interval", str(WINDOW_MS), "--stability-percentage", "50"]
        subprocess.run(command, check=True, timeout=30, **_QUIETLY)
        (row,) = csv.DictReader(table)
    return {
        "connections": connections,
        "per_second": float(row["Inferences/Second"]),
        "p50_ms": int(row["p50 latency"]) / 1000,
        "p99_ms": int(row["p99 latency"]) / 1000,
        "server_queue_ms": int(row["Server Queue"]) / 1000,
    }


def rate_by_the_server(site_packages, server, model, grpc, connections, seconds=1.0):
    """Returns the answers a second that the server counts while perf_analyzer loads it.

    perf_analyzer's own report waits for stable windows, which may not come in half a minute.
    """

    def answered():
        (stats,) = server.http.get(f"/v2/models/{model}/stats").json()["model_stats"]
        return stats["inference_stats"]["success"]["count"], time.monotonic()

    before, _ = answered()
    command = _command(site_packages, server, model, grpc, connections)
    with subprocess.Popen([*command, "--measurement-interval", "60000"], **_QUIETLY) as client:
        try:
            eventually(lambda: answered()[0] > before + 10 * connections, 15)
            first, began = answered()
            time.sleep(seconds)
            last, ended = answered()
            assert client.poll() is None, "perf_analyzer ended early."
        finally:
            client.kill()
    return round((last - first) / (ended - began))


def _command(site_packages, server, model, grpc, connections):
    program = Path(site_packages, "perf_analyzer", "bin", "perf_analyzer")
    program.chmod(0o755)
    protocol, port = ("grpc", server.grpc_port) if grpc else ("http", server.port)
    address = ["-i", protocol, "-u", f"127.0.0.1:{port}", "-m", model]
    return [program, "--sync", *address, "--concurrency-range", str(connections)]
