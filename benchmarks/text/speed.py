"""From text to vector over HTTP with the real all-MiniLM-L6-v2, against two servers on PyTorch.

python -m benchmarks.text.speed [--python PEERS_PYTHON] [--cpu] [--onnx FOLDER] [--weights FOLDER]
"""

import argparse
import base64
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

import httpx
import numpy as np
import onnxruntime
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from benchmarks.load import measure
from benchmarks.report import Report
from benchmarks.servers import PEERS, Enginesmith, Peer
from benchmarks.text.samples import EMBEDDER, EMBEDDER_ONNX, mixed
from benchmarks.wire import Binary, checked_requests

NAME = "minilm"
MAX_LENGTH = 256
TOLERANCE = 0.02


@dataclass(frozen=True)
class Scale:
    device: str
    texts: int
    seconds: float
    clients: int
    # By the texts of a request.
    connections: dict
    mosec_workers: tuple


GPU = Scale("cuda", 512, 2, 4, {1: (1, 32, 128, 256), 32: (1, 8, 32, 64)}, (1, 4))
# Enough to show that it all runs.
CPU = Scale("cpu", 64, 4, 1, {1: (1, 8), 32: (1, 2)}, (1,))


@dataclass(frozen=True)
class OpenAi:
    path: str

    def encode(self, texts):
        body = {"model": NAME, "input": texts, "encoding_format": "base64"}
        return self.path, json.dumps(body).encode(), {"Content-Type": "application/json"}

    def decode(self, response):
        rows = (base64.b64decode(item["embedding"]) for item in response.json()["data"])
        return np.frombuffer(b"".join(rows), np.float32)


class Work:
    """Texts, their tokens, and the vectors that ONNX Runtime and NumPy make of them."""

    def __init__(self, folder, count):
        self.graph, self.tokenizer_file = folder / "onnx" / "model.onnx", folder / "tokenizer.json"
        self._tokenizer = Tokenizer.from_file(str(self.tokenizer_file))
        self._tokenizer.enable_truncation(MAX_LENGTH)
        self._tokenizer.enable_padding()
        self.texts = mixed(count)
        session = onnxruntime.InferenceSession(self.graph, providers=["CPUExecutionProvider"])
        states = [session.run(None, self.tokens([text]))[0][0] for text in self.texts]
        self.lengths = [len(one) for one in states]
        means = np.array([one.mean(0) for one in states])
        self._vectors = means / np.linalg.norm(means, axis=1, keepdims=True)

    def tokens(self, texts):
        rows = self._tokenizer.encode_batch(texts)
        fields = {
            "input_ids": "ids",
            "attention_mask": "attention_mask",
            "token_type_ids": "type_ids",
        }
        return {n: np.array([getattr(row, field) for row in rows]) for n, field in fields.items()}

    def requests(self, server, wire, size, as_tokens=False):
        parts = [slice(start, start + size) for start in range(0, len(self.texts), size)]
        feeds = [self.tokens(self.texts[p]) if as_tokens else self.texts[p] for p in parts]
        return checked_requests(server, wire, feeds, [self._vectors[p] for p in parts], TOLERANCE)


def run(report, folder, python, scale=GPU, onnx=None, weights=None, peers=("mosec", "infinity")):
    """`python` has the peers. With none, only enginesmith is measured."""
    onnx = onnx or snapshot_download(EMBEDDER_ONNX, allow_patterns=["*.json", "onnx/model.onnx"])
    work, results = Work(Path(onnx), scale.texts), {}
    lengths = np.percentile(work.lengths, [0, 50, 90, 100]).tolist()
    report.add("MiniLM", "tokens", dict(zip(("min", "p50", "p90", "max"), lengths, strict=True)))

    def sweep(label, server, wire, as_tokens=False):
        for size, counts in scale.connections.items():
            requests, title = work.requests(server, wire, size, as_tokens), _title(size)
            for count in counts:
                point = measure(server, requests, count, scale.seconds, processes=scale.clients)
                results.setdefault(size, {}).setdefault(label, []).append(point)
                report.add(title, label, point)

    with Enginesmith(folder / "ours") as ours:
        build = ours.deploy(
            work.graph,
            files=[("tokenizer", ("tokenizer.json", work.tokenizer_file.read_bytes()))],
            name=NAME,
            task="embed",
            precision="fp16" if scale is GPU else "model",
            dims=f"batch_size=1:32:128,sequence_length=1:32:{MAX_LENGTH}",
        )
        report.add("MiniLM", "enginesmith", {key: build[key] for key in ("device", "runtime")})
        assert scale is CPU or build["device"] == "gpu", "The engine is not on a GPU. Try --cpu."
        sweep("enginesmith", ours, OpenAi("/v1/embeddings"))
        sweep("enginesmith, ready tokens", ours, Binary(NAME, "embedding"), as_tokens=True)
    if python:
        weights = weights or snapshot_download(EMBEDDER, allow_patterns=["*.json", "*.safetensors"])
        for label, start, path in _peers(
            python, folder, str(Path(weights).absolute()), scale, peers
        ):
            try:
                with start() as peer:
                    sweep(label, peer, OpenAi(path))
            except (AssertionError, httpx.HTTPError) as error:
                report.add("MiniLM", label, {"did_not_run": str(error)[-600:]})
    for size, servers in results.items():
        report.add(_title(size), "ratios", _ratios(servers))


def _title(size):
    return f"MiniLM, {size} to a request"


def _peers(python, folder, weights, scale, wanted):
    # Infinity would report its use.
    quiet = {"DO_NOT_TRACK": "1", "INFINITY_ANONYMOUS_USAGE_STATS": "0", "HF_HUB_OFFLINE": "1"}

    def starter(arguments, health):
        return lambda: Peer(folder / "peer", lambda port: [python, *arguments(port)], health, quiet)

    for workers in scale.mosec_workers if "mosec" in wanted else ():
        script = [PEERS / "text_with_mosec.py", weights, scale.device, str(workers)]
        start = starter(lambda port, script=script: [*script, port], "/metrics")
        yield f"sentence-transformers in Mosec x{workers}", start, "/inference"
    if "infinity" in wanted:
        command = ["-c", "from infinity_emb.cli import cli; cli()", "v2", "--model-id", weights]
        command += ["--served-model-name", NAME, "--engine", "torch", "--device", scale.device]
        command += ["--batch-size", "128", "--no-bettertransformer", "--no-model-warmup"]
        command += ["--log-level", "error", "--host", "127.0.0.1", "--port"]
        yield "Infinity", starter(lambda port: [*command, port], "/health"), "/embeddings"


def _ratios(servers):
    """Each server's first point is its lone request."""
    peaks = {label: max(one.per_second for one in points) for label, points in servers.items()}
    ours, tokens = peaks.pop("enginesmith"), peaks.pop("enginesmith, ready tokens")
    ratios = {"of_ready_tokens": ours / tokens}
    if peaks:
        ratios["of_best_peer"] = ours / max(peaks.values())
        lone = min(servers[label][0].p50_ms for label in peaks)
        ratios["lone_p50_of_best_peer"] = servers["enginesmith"][0].p50_ms / lone
    return {name: round(ratio, 2) for name, ratio in ratios.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.text.speed")
    parser.add_argument("--python", help="the interpreter that has the peers")
    parser.add_argument("--peers", nargs="+", default=["mosec", "infinity"])
    parser.add_argument("--cpu", action="store_true", help="a short trial with no GPU")
    parser.add_argument("--onnx", help=f"a copy of {EMBEDDER_ONNX}, for a host with no network")
    parser.add_argument("--weights", help=f"a copy of {EMBEDDER}, likewise")
    parser.add_argument("--out", default="benchmarks/results")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="enginesmith-benchmark-") as scratch:
        run(
            Report(given.out, "text"),
            Path(scratch),
            given.python and Path(given.python).absolute(),
            CPU if given.cpu else GPU,
            given.onnx,
            given.weights,
            given.peers,
        )
