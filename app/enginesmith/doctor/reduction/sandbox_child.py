"""Compiles and runs graphs, for `sandbox.Sandbox`."""

import socket
import threading
from contextlib import suppress
from dataclasses import replace

from enginesmith.backends import load_engine, open_compiler
from enginesmith.backends.interface import (
    CompileError,
    DeviceError,
    Engine,
    LoadError,
    Problem,
    RunError,
)
from enginesmith.core.signature import Signature
from enginesmith.doctor.diagnosis.warnings import require_consistent
from enginesmith.doctor.proofs.reference import pack, unpack
from enginesmith.doctor.reduction.sandbox import Compile, Done, Progress, Run, Setup, TrialTask
from enginesmith.doctor.reduction.suspect import Failure
from enginesmith.system.frames import frame, receive
from enginesmith.system.processes import begin_child


class _Server:
    _signature: Signature

    def __init__(self, setup: Setup, connection: socket.socket) -> None:
        self._setup = setup
        self._connection = connection
        self._lock = threading.Lock()  # TensorRT calls from its own threads.
        self._path = setup.work_dir / "sandbox.engine"
        self._compiler = open_compiler(setup.backend, setup.config, self)
        self._engine: Engine | None = None

    def log(self, line: str) -> None:
        pass

    def progress(self, phase: str, fraction: float) -> None:
        self.send(Progress())

    def send(self, message: Progress | Done) -> None:
        with self._lock:
            self._connection.sendall(frame(message))

    def compile(self, request: Compile) -> Done:
        self._engine, options = None, self._setup.options
        self.send(Progress())
        try:
            parsed = self._compiler.compile(
                request.model,
                request.profiles,
                self._path,
                workspace_mb=options.workspace_mb,
                refittable=options.refit,
            )
            require_consistent(parsed)
        except CompileError as error:
            return Done(Failure("refused", error.problems))
        self._signature = Signature(parsed.inputs, parsed.outputs, request.profiles)
        return Done()

    def run(self, request: Run) -> Done:
        backend = self._setup.backend
        # ONNX Runtime's engines are verified on the CPU.
        config = replace(self._setup.config, gpu=backend == "tensorrt")
        try:
            self._engine = self._engine or load_engine(backend, self._path, self._signature, config)
            return Done(outputs=pack(self._engine.run(unpack(request.inputs), request.profile)))
        except (RunError, LoadError, DeviceError, MemoryError) as error:
            return Done(Failure("cannot_run", [Problem(str(error))]))


def main() -> None:
    task = begin_child(TrialTask)
    with socket.socket(fileno=task.connection_fd) as connection, suppress(EOFError):
        server = _Server(task.setup, connection)
        while True:
            request = receive(connection, Compile | Run)
            is_run = isinstance(request, Run)
            server.send(server.run(request) if is_run else server.compile(request))
