"""The part of the probe that touches native code."""

import importlib.util
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from enginesmith.backends import load_engine, open_compiler
from enginesmith.backends.interface import BackendConfig, DeviceError
from enginesmith.backends.probe import ProbeTask
from enginesmith.core.profiles import Profile, Range
from enginesmith.core.signature import Signature
from enginesmith.core.targets import Backend, Gpu, Host, Runtime, Target
from enginesmith.system.frames import frame
from enginesmith.system.processes import begin_child

_TINY_MODEL = """
<ir_version: 8, opset_import: ["" : 17]>
tiny (float[N, 4] x) => (float[N, 4] y) { y = Add(x, x) }
"""


class _Silence:
    def log(self, line: str) -> None:
        pass

    def progress(self, phase: str, fraction: float) -> None:
        pass


def list_host() -> Host:
    from enginesmith.backends.cuda.bindings import list_gpus
    from enginesmith.backends.onnxruntime import TARGET, has_cuda

    no_gpu = "CUDA lists none"
    try:
        gpus = list_gpus()
    except DeviceError as error:
        gpus, no_gpu = [], str(error)
    runtimes = [Runtime(TARGET, can_build=True, can_run=True)]
    if any(map(importlib.util.find_spec, ("tensorrt", "tensorrt_rtx"))):
        runtimes.append(_describe_tensorrt(gpus, no_gpu))
    elif gpus:
        reason = "TensorRT is not installed. Install enginesmith's 'tensorrt' extra, or 'rtx'."
        runtimes.append(Runtime(Target("tensorrt", "none"), False, False, reason=reason))
    if gpus and has_cuda():
        target = replace(TARGET, device=gpus[0].compute_capability)
        runtimes.append(Runtime(target, can_build=False, can_run=True))
    return Host(runtimes, gpus)


def _describe_tensorrt(gpus: list[Gpu], no_gpu: str) -> Runtime:
    try:
        from enginesmith.backends.tensorrt import edition
    except (ImportError, OSError) as error:
        reason = f"TensorRT cannot be imported ({error}). Install it again, with its libraries."
        return Runtime(Target("tensorrt", "unknown"), False, False, reason=reason)
    target = edition.target(None)
    if not edition.IS_SUPPORTED:
        oldest = ".".join(map(str, edition.OLDEST_VERSION))
        return Runtime(target, False, False, reason=f"{target} is too old. Install {oldest}+.")
    if gpus:
        return Runtime(target, edition.BUILDS_WITHOUT_GPU, can_run=True)
    reason = (
        f"This host has no usable GPU: {no_gpu}. "
        "In a container, start it with the NVIDIA runtime (--gpus all)."
    )
    return Runtime(target, edition.BUILDS_WITHOUT_GPU, can_run=False, reason=reason)


def run_tiny_engine(backend: Backend, config: BackendConfig, folder: Path) -> None:
    model, plan = folder / "tiny.onnx", folder / "tiny.plan"
    onnx.save(onnx.parser.parse_model(_TINY_MODEL), model)
    profiles = [Profile("default", {"x": Range((1, 4), (1, 4), (2, 4))})]
    parsed = open_compiler(backend, config, _Silence()).compile(model, profiles, plan)
    engine = load_engine(backend, plan, Signature(parsed.inputs, parsed.outputs, profiles), config)
    x = np.arange(8, dtype=np.float32).reshape(2, 4)
    if not np.array_equal(engine.run({"x": x}, 0)["y"], x + x):
        raise DeviceError("its answer was wrong")


def main() -> None:
    task = begin_child(ProbeTask)
    if task.trial is None:
        task.report.write_bytes(frame(list_host()))
        return
    try:
        run_tiny_engine(task.backend, task.trial, task.report.parent)
    except Exception as error:  # Whatever stops the trial is its answer.
        sys.exit(" ".join(str(error).split()))
    task.report.touch()


if __name__ == "__main__":
    main()
