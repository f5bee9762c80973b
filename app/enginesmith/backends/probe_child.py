"""The part of the probe that touches native code."""

import importlib.util
import os
import sys
from pathlib import Path

import numpy as np

from enginesmith.backends import load_engine, open_compiler
from enginesmith.backends.cuda.shortage import SHORTAGES
from enginesmith.backends.driver import advice, driver_version
from enginesmith.backends.interface import BackendConfig, DeviceError, Shortage
from enginesmith.backends.probe import LOGGED_ERROR, ProbeTask
from enginesmith.core.profiles import Profile, Range
from enginesmith.core.signature import Signature
from enginesmith.core.targets import Backend, Host, Runtime, Target
from enginesmith.system.children import Parent

_TINY_MODEL = """
<ir_version: 8, opset_import: ["" : 17]>
tiny (float[N, 4] x) => (float[N, 4] y) { y = Add(x, x) }
"""
# The values of CUDA_VISIBLE_DEVICES by which people hide all GPUs.
_HIDING = ("", "-1", "none")
_IN_A_CONTAINER = "In a container, start it with the NVIDIA runtime (--gpus all)."
_MEND_DRIVER = (
    "After an update of the driver, restart the machine. "
    "Otherwise check CUDA_VISIBLE_DEVICES, and that the driver's libcuda.so.1 is the one found."
)


class _ErrorPrinter:
    def log(self, line: str) -> None:
        if line.startswith(LOGGED_ERROR):
            print(*line.split(), flush=True)

    def progress(self, phase: str, fraction: float) -> None:
        pass


def list_host() -> Host:
    from enginesmith.backends.cuda.bindings import NO_GPU_ERRORS, list_gpus
    from enginesmith.backends.onnxruntime import TARGET, has_cuda

    no_gpu = "CUDA_ERROR_NO_DEVICE"
    try:
        gpus = list_gpus()
    except DeviceError as error:
        gpus, no_gpu = [], str(error)
    driver = driver_version()
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip().lower() in _HIDING
    has_gpu = not is_hidden and bool(gpus or driver or no_gpu not in NO_GPU_ERRORS)
    host = Host([Runtime(TARGET, can_build=True, can_run=True)], gpus, driver, has_gpu)
    if any(map(importlib.util.find_spec, ("tensorrt", "tensorrt_rtx"))):
        host.runtimes.append(_describe_tensorrt(host, no_gpu))
    elif has_gpu:
        fix = advice(gpus[0], driver) if gpus else f"CUDA fails too: {no_gpu}. {_MEND_DRIVER}"
        host.runtimes.append(_unusable("none", "TensorRT is not installed.", fix))
    if gpus and has_cuda():
        host.runtimes.append(Runtime(TARGET.on(gpus[0]), can_build=False, can_run=True))
    return host


def _describe_tensorrt(host: Host, no_gpu: str) -> Runtime:
    try:
        from enginesmith.backends.tensorrt import edition
    except (ImportError, OSError) as error:
        cause = f"TensorRT cannot be imported ({error})."
        return _unusable("unknown", cause, "Install it again, with its libraries.")
    target = edition.target(None)
    if not edition.IS_SUPPORTED:
        fix = f"Install {'.'.join(map(str, edition.OLDEST_VERSION))}+."
        return Runtime(target, False, False, cause=f"{target} is too old.", fix=fix)
    if host.gpus:
        return Runtime(target, edition.BUILDS_WITHOUT_GPU, can_run=True)
    cause = f"This host has no usable GPU: {no_gpu}."
    fix = _MEND_DRIVER if host.has_gpu else _IN_A_CONTAINER
    return Runtime(target, edition.BUILDS_WITHOUT_GPU, can_run=False, cause=cause, fix=fix)


def _unusable(version: str, cause: str, fix: str) -> Runtime:
    return Runtime(Target("tensorrt", version), False, False, cause=cause, fix=fix)


def run_tiny_engine(backend: Backend, config: BackendConfig, folder: Path) -> None:
    import onnx

    model, plan = folder / "tiny.onnx", folder / "tiny.plan"
    onnx.save(onnx.parser.parse_model(_TINY_MODEL), model)
    profiles = [Profile("default", {"x": Range((1, 4), (1, 4), (2, 4))})]
    parsed = open_compiler(backend, config, _ErrorPrinter()).compile(model, profiles, plan)
    engine = load_engine(backend, plan, Signature(parsed.inputs, parsed.outputs, profiles), config)
    x = np.arange(8, dtype=np.float32).reshape(2, 4)
    if not np.array_equal(engine.run({"x": x}, 0)["y"], x + x):
        raise DeviceError("its answer was wrong")


def main() -> None:
    parent = Parent(ProbeTask)
    task: ProbeTask = parent.task
    if task.config is None:
        parent.send(list_host())
        return

    def pass_untried(_: Shortage) -> None:
        """Reports a full GPU as usable, or all models would go to the CPU until the next start."""
        parent.send(None)
        os._exit(0)

    try:
        SHORTAGES.start(task.config.cuda, pass_untried)
        run_tiny_engine(task.backend, task.config, task.folder)
    except Exception as error:  # Whatever stops the engine is the reason that the parent gives.
        sys.exit(" ".join(str(error).split()))
    parent.send(None)
