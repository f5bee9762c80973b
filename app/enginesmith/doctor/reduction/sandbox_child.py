"""Compiles and runs graphs, for `sandbox.Sandbox`."""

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
from enginesmith.doctor.reduction.sandbox import Compile, Done, Progress, Run, Setup
from enginesmith.doctor.reduction.suspect import Failure
from enginesmith.system.children import Parent


class _Server:
    _signature: Signature

    def __init__(self, setup: Setup, parent: Parent) -> None:
        self._setup = setup
        self._parent = parent
        self._path = setup.work_dir / "sandbox.engine"
        self._compiler = open_compiler(setup.backend, setup.config, self)
        self._engine: Engine | None = None

    def log(self, line: str) -> None:
        pass

    def progress(self, phase: str, fraction: float) -> None:
        self._parent.send(Progress())

    def compile(self, request: Compile) -> Done:
        self._engine, options = None, self._setup.options
        self._parent.send(Progress())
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
    parent = Parent(Setup)
    server = _Server(parent.task, parent)
    for request in parent.requests(Compile | Run):
        parent.send(server.run(request) if isinstance(request, Run) else server.compile(request))
