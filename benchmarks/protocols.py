"""Times each task through each protocol, on a small and a large input.

python -m benchmarks.protocols [TASK...]

The models are trivial and run on the CPU, so the figures are the service's own cost.
"""

import argparse
import base64
import http.client
import json
import statistics
import tempfile
import time
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import grpc
import httpx
import numpy as np
from tritonclient.grpc import service_pb2

from benchmarks.limits import photo
from benchmarks.report import Report
from benchmarks.servers import Enginesmith
from benchmarks.wire import JSON_LENGTH
from enginesmith.core.tensors import DATATYPES
from tests.support import detectors, entities, models, pictures, text
from tests.support.operations import NO_GPU
from tests.support.service import GRPC_DIRECT, npy

SECONDS = 0.5
QUERY = "a pet is on the road"


@dataclass(frozen=True)
class Task:
    model: object
    # By the size's name: the model's one input, as numbers, texts or picture files.
    inputs: dict[str, np.ndarray]
    options: dict[str, object] = field(default_factory=dict)
    input_name: str = "x"


def _tasks():
    def texts(model, task, *files, is_paired=False):
        sizes = {"1 text": text.sentences(1), "256 texts": text.sentences(256)}
        inputs = {
            size: np.array([[QUERY, one] for one in rows] if is_paired else rows, object)
            for size, rows in sizes.items()
        }
        return Task(model, inputs, {"task": task, "files": [text.tokenizer_part(), *files]}, "text")

    numbers = np.random.default_rng(0).random((2048, 64), np.float32)
    jpegs = {
        "1 JPEG of 640x480": np.array([photo((640, 480))], object),
        "8 JPEGs of 1280x720": np.array([photo((1280, 720), seed) for seed in range(8)], object),
    }
    return {
        "tensors": Task(models.scale(2, "N, 64"), {"1 row": numbers[:1], "2,048 rows": numbers}),
        "embed": texts(text.encoder(), "embed"),
        "rerank": texts(text.encoder(1), "rerank", is_paired=True),
        "classify": texts(text.encoder(3), "classify", pictures.labels_file()),
        "entities": texts(
            entities.tagger(), "entities", pictures.labels_file("\n".join(entities.LABELS))
        ),
        "pictures": Task(
            pictures.colour_classifier("N, 3, 224, 224"), jpegs, {"image": "imagenet"}
        ),
        "detect": Task(detectors.yolo(), jpegs, {"task": "detect"}),
    }


def _http_requests(model, name, values):
    """Returns the request of each HTTP protocol that can carry these values."""
    is_files = isinstance(values.flat[0], bytes)
    plain = [base64.b64encode(one).decode() for one in values] if is_files else values.tolist()
    tensor = {"name": name, "shape": values.shape, "datatype": DATATYPES[values.dtype]}
    raw, v2 = _raw(values), f"/v2/models/{model}/infer"
    sized = tensor | {"parameters": {"binary_data_size": len(raw)}}
    head = json.dumps({"inputs": [sized], "parameters": {"binary_data_output": True}}).encode()
    given = [{"b64": one} for one in plain] if is_files else plain
    ways = {
        "/infer, JSON": ("/infer", {"json": {"model": model, "inputs": {name: given}}}),
        "/v2, JSON": (v2, {"json": {"inputs": [tensor | {"data": plain}]}}),
        "/v2, binary": (v2, {"content": head + raw, "headers": {JSON_LENGTH: str(len(head))}}),
    }
    if name != "text":
        files = [(name, ("file", one)) for one in (values if is_files else [npy(values)])]
        accepted = {} if is_files else {"Accept": "application/x-npz"}
        form = {"data": {"model": model}, "files": files, "headers": accepted}
        ways["/infer, form"] = ("/infer", form)
    elif model == "embed":
        ways["/v1"] = ("/v1/embeddings", {"json": {"model": model, "input": plain}})
        ways["/tei"] = ("/tei/embed/embed", {"json": {"inputs": plain}})
    elif model == "rerank":
        documents = [document for _, document in plain]
        body = {"model": model, "query": QUERY, "documents": documents}
        ways["/v1"] = ("/v1/rerank", {"json": body})
        ways["/tei"] = ("/tei/rerank/rerank", {"json": {"query": QUERY, "texts": documents}})
    elif model == "classify":
        ways["/tei"] = ("/tei/classify/predict", {"json": {"inputs": [[one] for one in plain]}})
    return {
        protocol: httpx.Request("POST", f"http://localhost{path}", **content)
        for protocol, (path, content) in ways.items()
    }


def _grpc_request(model, name, values):
    message = service_pb2.ModelInferRequest(model_name=model, raw_input_contents=[_raw(values)])
    message.inputs.add(name=name, datatype=DATATYPES[values.dtype], shape=values.shape)
    return message.SerializeToString()


def _raw(values):
    if not values.dtype.hasobject:
        return values.tobytes()
    strings = [one if isinstance(one, bytes) else one.encode() for one in values.flat]
    return b"".join(len(one).to_bytes(4, "little") + one for one in strings)


def _send(connection, request):
    connection.request("POST", request.url.path, request.read(), dict(request.headers))
    reply = connection.getresponse()
    body = reply.read()
    assert reply.status == 200, body


def _measure(send, processes):
    """Sends one request at a time. Returns their p50, and the CPU time of each in `processes`."""

    def cpu_seconds():
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    for _ in range(3):
        send()
    before, seconds = cpu_seconds(), []
    while sum(seconds) < SECONDS:
        started = time.perf_counter()
        send()
        seconds.append(time.perf_counter() - started)
    figures = {
        "p50_ms": statistics.median(seconds),
        "cpu_ms": (cpu_seconds() - before) / len(seconds),
    }
    return {name: round(1000 * figure, 2) for name, figure in figures.items()}


def _time_task(report, service, model, task):
    service.deploy(task.model, name=model, backend="onnxruntime", **task.options)
    processes = [*service.children("api.main"), service.runner(model)]
    with (
        closing(http.client.HTTPConnection("127.0.0.1", service.port)) as connection,
        grpc.insecure_channel(service.grpc, GRPC_DIRECT) as channel,
    ):
        call = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        for size, values in task.inputs.items():
            sent = (model, task.input_name, values)
            ways = {
                protocol: partial(_send, connection, request)
                for protocol, request in _http_requests(*sent).items()
            }
            for protocol, send in (ways | {"gRPC": partial(call, _grpc_request(*sent))}).items():
                report.add(f"{model}, {size}", protocol, _measure(send, processes))


def main():
    tasks = _tasks()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.protocols", description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=", ".join(tasks))
    parser.add_argument("--out", default="benchmarks/results")
    arguments = parser.parse_args()
    report = Report(arguments.out, "protocols")
    with (
        tempfile.TemporaryDirectory(prefix="enginesmith-benchmark-") as folder,
        Enginesmith(Path(folder), grpc=True, workers=1, environment=NO_GPU) as service,
    ):
        for name in arguments.tasks or tasks:
            _time_task(report, service, name, tasks[name])


if __name__ == "__main__":
    main()
