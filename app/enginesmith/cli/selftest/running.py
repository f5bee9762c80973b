"""Runs one of the self-test's checks as a client would, against ONNX Runtime's answers."""

import io
import os
import re
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx

from enginesmith.backends.onnxruntime import open_session, session_options
from enginesmith.cli.client import CommandClient, Document
from enginesmith.cli.exits import Exit, Failure
from enginesmith.cli.flags import ServerFlags
from enginesmith.cli.selftest.models import Check
from enginesmith.core.errors import ServiceError
from enginesmith.core.tensors import Arrays

# The settings that say how to use the GPU. Any other could point at a real service's data.
_KEPT_SETTINGS = ("ENGINESMITH_CUDA", "ENGINESMITH_PLUGIN_DIR")
_BUILD_SECONDS = 600
# A runner that cannot capture a graph, or warm a shape, still answers rightly.
_SLOW_PATH = re.compile(r"Shapes .* (run with no graph|stay off the ladder).*")


@dataclass(frozen=True)
class Result:
    check: str
    outcome: Literal["works", "not in this edition", "FAILED"]
    detail: str


@contextmanager
def own_service(log: Path) -> Iterator[CommandClient]:
    """Runs a service for the self-test. Its data lies beside its log."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if name in _KEPT_SETTINGS or not name.upper().startswith("ENGINESMITH_")
    }
    environment["ENGINESMITH_BUILD_TIMEOUT_SECONDS"] = str(_BUILD_SECONDS)
    command = [sys.executable, "-m", "enginesmith", "serve", "--port", "0", "--workers", "1"]
    with (
        log.open("wb") as file,
        subprocess.Popen(
            command, cwd=log.parent, env=environment, stdout=file, stderr=file
        ) as process,
    ):
        try:
            while not (found := re.search(r"Serving on (http://[\d.:]+)", log.read_text())):
                if process.poll() is not None:
                    message = f"The service did not start: {log.read_text()[-1000:]}"
                    raise Failure(Exit.FAILED, message, "unreachable")
                time.sleep(0.1)
            client = CommandClient(ServerFlags(found[1]), trust_env=False)
            with closing(client.http):
                yield client
        finally:
            process.terminate()


def run_check(client: CommandClient, check: Check, log: Path) -> Result:
    name, logged = f"check-{uuid.uuid4().hex[:8]}", len(log.read_text())
    try:
        build = _upload(client, "/models", check.model, check.sample, name=name, **check.options)
        error = _worst_error(client, name, check, check.model)
        if check.refitted:
            build = _upload(client, f"/models/{name}/refit", check.refitted, None)
            error = max(error, _worst_error(client, name, check, check.refitted))
        client.call("DELETE", f"/models/{name}")
    except ServiceError as failure:
        refused: Any = failure.details.get("build", {})
        runtime, codes = (
            refused.get("runtime") or {},
            [f["code"] for f in refused.get("findings", ())],
        )
        if runtime.get("name") == "tensorrt-rtx" and "data_dependent_shape" in codes:
            return Result(check.name, "not in this edition", "Standard TensorRT has it.")
        return Result(check.name, "FAILED", str(failure))
    detail = f"{build['runtime']['name']} on the {build['device'].upper()}, error {error:.1g}"
    if check.clients > 1 and (slow := _SLOW_PATH.search(log.read_text(), logged)):
        return Result(check.name, "FAILED", f"{detail}. {slow[0]}")
    if not build["verification"]["passed"]:
        return Result(check.name, "FAILED", f"{detail}. {build['verification']['reason']}")
    return Result(check.name, "works" if error <= check.tolerance else "FAILED", detail)


def _upload(
    client: CommandClient, path: str, model: onnx.ModelProto, sample: Arrays | None, **fields: str
) -> Document:
    files = {"file": ("model.onnx", model.SerializeToString())}
    if sample:
        stream = io.BytesIO()
        arrays: dict[str, Any] = dict(sample)
        np.savez(stream, **arrays)
        files["sample"] = ("sample.npz", stream.getvalue())
    build: Document = client.call("POST", f"{path}?wait=true", data=fields, files=files)["build"]
    return build


def _worst_error(client: CommandClient, name: str, check: Check, model: onnx.ModelProto) -> float:
    """Returns the worst error as a share of the largest value.

    It is infinite for another shape, or a NaN.
    """
    reference = open_session(model.SerializeToString(), session_options())

    def error_of(inputs: Arrays) -> float:
        body = {"model": name, "inputs": {key: array.tolist() for key, array in inputs.items()}}
        output = client.call("POST", "/infer", json=body)["outputs"]["y"]
        (right,), got = reference.run(None, inputs), np.array(output["data"], float)
        if tuple(output["shape"]) != right.shape or not np.isfinite(got).all():
            return np.inf
        return float(np.abs(got - right).max(initial=0) / np.abs(right).max(initial=1e-6))

    with ThreadPoolExecutor(check.clients) as pool:
        return max(pool.map(error_of, check.requests))
