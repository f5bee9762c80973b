"""NVIDIA's own load generator, as a check on ours."""

import csv
import os
import subprocess
import tempfile
from pathlib import Path

WINDOW_MS = 500


def perf_analyzer(site_packages, server, model, grpc=False, connections=1):
    """Few connections only: with 64 and images, it was killed within 45 s."""
    program = Path(site_packages, "perf_analyzer", "bin", "perf_analyzer")
    program.chmod(0o755)
    with tempfile.NamedTemporaryFile("r", suffix=".csv") as table:
        protocol, port = ("grpc", server.grpc_port) if grpc else ("http", server.port)
        command = [program, "--sync", "-i", protocol, "-u", f"127.0.0.1:{port}", "-m", model]
        command += ["--concurrency-range", str(connections), "-f", table.name]
        command += ["--measurement-interval", str(WINDOW_MS), "--stability-percentage", "50"]
        # Or its gRPC connections share channels, and few API processes get traffic.
        environment = os.environ | {"TRITON_CLIENT_GRPC_CHANNEL_MAX_SHARE_COUNT": "1"}
        subprocess.run(command, check=True, timeout=30, env=environment, stdout=subprocess.DEVNULL)
        (row,) = csv.DictReader(table)
    return {
        "connections": connections,
        "per_second": float(row["Inferences/Second"]),
        "p50_ms": int(row["p50 latency"]) / 1000,
        "p99_ms": int(row["p99 latency"]) / 1000,
        "server_queue_ms": int(row["Server Queue"]) / 1000,
    }
