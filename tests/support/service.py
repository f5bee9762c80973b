"""`enginesmith serve` and `enginesmith worker`, as real processes."""

import io
import os
import re
import signal
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import httpx
import numpy as np
import psutil

# Generous, as CI is slow. No test depends on how much of it is used.
PATIENCE = 120

GRPC_DIRECT = [("grpc.enable_http_proxy", 0)]


def eventually(condition, seconds=PATIENCE):
    """Poll until `condition` returns something true, and return that."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s: {condition}"
        time.sleep(0.05)
    return result


def npy(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def npz(**arrays):
    stream = io.BytesIO()
    np.savez(stream, **arrays)
    return stream.getvalue()


def unique_name():
    return f"m{uuid.uuid4().hex[:10]}"


class Process:
    """One command. Keyword arguments are settings, passed as ENGINESMITH_* variables."""

    def __init__(self, folder, *arguments, environment=None, **settings):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.data_dir = Path(settings.setdefault("data_dir", self.folder / "data"))
        # So that a held build keeps the others queued, however many cores there are.
        settings.setdefault("builds_at_once", 1)
        self.log_path = self.folder / f"{arguments[0]}-{uuid.uuid4().hex[:6]}.log"
        self.arguments = arguments
        self.environment = {k: v for k, v in os.environ.items() if not k.startswith("ENGINESMITH_")}
        self.environment |= {f"ENGINESMITH_{k.upper()}": str(v) for k, v in settings.items() if v}
        self.environment |= environment or {}
        # Each test starts several interpreters, which would otherwise compile every import.
        self.environment.pop("PYTHONDONTWRITEBYTECODE", None)
        self.start()

    def start(self):
        with self.log_path.open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "enginesmith", *self.arguments],
                env=self.environment,
                cwd=self.folder,
                stdout=log,
                stderr=subprocess.STDOUT,
            )

    @property
    def grpc(self):
        return re.search(r"Serving gRPC on ([\d.:]+)", self.log)[1]

    @property
    def log(self):
        return self.log_path.read_text()

    def children(self, module=""):
        """Living descendants that run a module ending in `module`, such as "runner.main"."""
        found = []
        for child in psutil.Process(self.process.pid).children(recursive=True):
            with suppress(psutil.Error):
                if (words := child.cmdline()) and words[-1].endswith(module):
                    found.append(child)
        return found

    def stop(self, how=signal.SIGTERM):
        if self.process.poll() is None:
            self.process.send_signal(how)
        try:
            return self.process.wait(PATIENCE)
        finally:
            self.process.kill()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        print(self.log)  # Shown if the test has failed.


class Worker(Process):
    def __init__(self, folder, **settings):
        super().__init__(folder, "worker", **settings)


class Service(Process):
    """`http` is a client for it, which sends the first admin key if there is one."""

    def __init__(self, folder, *flags, **settings):
        self.key = str(settings.get("admin_keys", "")).split(",")[0].strip()
        super().__init__(folder, "serve", "--port", "0", *flags, **{"workers": 1, **settings})

    def start(self):
        super().start()

        def address():
            assert self.process.poll() is None, self.log
            return re.search(r"Serving on (https?)://[\d.]+:(\d+)", self.log)

        try:
            scheme, port = eventually(address).groups()
        except BaseException:
            self.process.kill()
            raise
        self.port, self.url = int(port), f"{scheme}://127.0.0.1:{port}"
        self.http = self.client()

    def client(self, **options):
        """With connections of its own."""
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=None)
        defaults = {"headers": headers, "timeout": 5 * PATIENCE, "limits": limits}
        return httpx.Client(base_url=self.url, trust_env=False, verify=False, **defaults | options)

    def stop(self, how=signal.SIGTERM):
        try:
            return super().stop(how)
        finally:
            self.http.close()

    def restart(self, how=signal.SIGTERM):
        self.stop(how)
        self.start()

    def upload(self, model, *, wait=True, files=(), path="/models", headers=None, **fields):
        """`model` is an ONNX message, bytes or a path. Returns the response."""
        if hasattr(model, "SerializeToString"):
            model = model.SerializeToString()
        content = model if isinstance(model, bytes) else Path(model).read_bytes()
        if path == "/models":
            fields.setdefault("name", unique_name())
        return self.http.post(
            path,
            params={"wait": wait},
            headers=headers,
            data={name: value for name, value in fields.items() if value is not None},
            files=[("file", ("model.onnx", content)), *files],
        )

    def deploy(self, model, **fields):
        """Upload, expect success, and return the build."""
        response = self.upload(model, **fields)
        assert response.status_code == 201, response.text
        return response.json()["build"]

    def build(self, build_id):
        return self.http.get(f"/builds/{build_id}").json()

    def finished(self, build_id):
        return eventually(lambda: (build := self.build(build_id))["finished_at"] and build)

    def infer(self, model, inputs, client=None, **options):
        """As JSON. Returns the response."""
        plain = {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in inputs.items()}
        return (client or self.http).post(
            "/infer", json={"model": model, "inputs": plain, **options}
        )

    def infer_arrays(self, model, inputs, client=None, **options):
        """As .npy parts, expecting success. Returns the outputs and the headers."""
        response = (client or self.http).post(
            "/infer",
            data={"model": model, **options},
            files=[(name, ("input.npy", npy(array))) for name, array in inputs.items()],
            headers={"Accept": "application/x-npz"},
        )
        assert response.status_code == 200, response.text
        return dict(np.load(io.BytesIO(response.content))), response.headers

    def runner(self, model):
        """The process that holds the model's engine."""
        engines = self.http.get("/system").json()["engines"]
        ready = [e for e in engines if e["model"] == model and e["state"] == "ready"]
        return psutil.Process(max(ready, key=lambda engine: engine["version"])["pid"])


def output(response, name="y"):
    assert response.status_code == 200, response.text
    return np.array(response.json()["outputs"][name]["data"])


def refusal(response, status, code=None):
    """Check an error's form, and return its text."""
    assert response.status_code == status, response.text
    body = response.json()
    assert re.fullmatch(r"[a-z0-9_]+", body["code"])
    assert code in (None, body["code"]), body
    return body["error"]
