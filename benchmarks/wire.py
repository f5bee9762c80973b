"""How each server takes tensors and gives one back."""

import json
from dataclasses import dataclass

import httpx
import numpy as np

from benchmarks.load import http_request
from enginesmith.core.tensors import DATATYPES

JSON_LENGTH = "Inference-Header-Content-Length"


@dataclass(frozen=True)
class Binary:
    """The Open Inference Protocol with binary tensors: ours and Triton's."""

    model: str
    output: str

    def encode(self, inputs):
        tensors = [
            {
                "name": name,
                "shape": array.shape,
                "datatype": DATATYPES[array.dtype],
                "parameters": {"binary_data_size": array.nbytes},
            }
            for name, array in inputs.items()
        ]
        outputs = [{"name": self.output, "parameters": {"binary_data": True}}]
        header = json.dumps({"inputs": tensors, "outputs": outputs}).encode()
        body = b"".join([header, *(array.tobytes() for array in inputs.values())])
        return f"/v2/models/{self.model}/infer", body, {JSON_LENGTH: str(len(header))}

    def decode(self, response):
        return np.frombuffer(response.content[int(response.headers[JSON_LENGTH]) :], np.float32)


@dataclass(frozen=True)
class Json:
    model: str
    output: str

    def encode(self, inputs):
        body = {"model": self.model, "inputs": {name: a.tolist() for name, a in inputs.items()}}
        return "/infer", json.dumps(body).encode(), {"Content-Type": "application/json"}

    def decode(self, response):
        return np.ravel(response.json()["outputs"][self.output]["data"])


@dataclass(frozen=True)
class Raw:
    """The bytes of the one tensor, for servers with no tensor format of their own."""

    path: str
    as_form: bool = False

    def encode(self, inputs):
        (array,) = inputs.values()
        if not self.as_form:
            return self.path, array.tobytes(), {"Content-Type": "application/octet-stream"}
        form = httpx.Request("POST", "http://localhost", files={"x": array.tobytes()})
        return self.path, form.read(), {"Content-Type": form.headers["Content-Type"]}

    def decode(self, response):
        return np.frombuffer(response.content, np.float32)


def checked_requests(server, wire, feeds, expected, tolerance):
    """The requests for `feeds`, once the server has answered each of them correctly."""
    encoded = [wire.encode(feed) for feed in feeds]
    url = f"http://127.0.0.1:{server.port}"
    with httpx.Client(base_url=url, timeout=300, trust_env=False, verify=False) as client:
        for (path, body, headers), right in zip(encoded, expected, strict=True):
            response = client.post(
                path, content=body, headers=headers | {"Accept-Encoding": "identity"}
            )
            assert response.status_code == 200, response.text
            error = np.abs(wire.decode(response) - right.ravel()).max() / np.abs(right).max()
            assert error < tolerance, f"{wire} is wrong by {error:.2g} of the largest value"
    return [http_request(*request) for request in encoded]
