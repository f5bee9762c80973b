"""fallback=true: ONNX Runtime gets the GPU if it is right there, and faster than on the CPU."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from enginesmith.backends import load_engine
from enginesmith.backends.cuda import open_cuda
from enginesmith.backends.interface import DeviceError, Engine, LoadError, RunError
from enginesmith.backends.messages import without_noise
from enginesmith.backends.onnxruntime import has_cuda
from enginesmith.builder.steps.context import BuildContext
from enginesmith.core.findings import Finding
from enginesmith.core.signature import Signature
from enginesmith.verification.cases import Case, with_rows
from enginesmith.verification.engine import verify_engine

_ROUNDS = 5
_TIMING_SECONDS = 5.0


def may_use_gpu(build: BuildContext) -> bool:
    job = build.job
    return build.backend == "onnxruntime" and job.options.fallback and job.config.gpu


def choose_device(
    build: BuildContext, on_cpu: Engine, signature: Signature, usual: Case, reference: Path
) -> Engine:
    """Returns the faster of the engines on the CPU and the GPU.

    If the GPU wins, the build's target and verification become the GPU's.
    """
    if not may_use_gpu(build):
        return on_cpu
    if not has_cuda():
        fix = "Install enginesmith's 'onnxruntime-gpu' extra, and build again."
        _note(build, "It runs on the CPU, as this ONNX Runtime has no CUDA provider.", fix)
        return on_cpu
    build.reporter.log("Trying ONNX Runtime on the GPU")
    try:
        on_gpu = load_engine("onnxruntime", build.engine, signature, build.job.config)
        result = verify_engine(on_gpu, signature, reference)
        if result.passed is False:
            _note(build, f"It runs on the CPU, as its answers differ on the GPU. {result.reason}")
            return on_cpu
        cases = [with_rows(signature, usual, 1), usual] if signature.batchable else [usual]
        cpu, gpu = _seconds(on_cpu, cases), _seconds(on_gpu, cases)
        capability = open_cuda(build.job.config.cuda).compute_capability()
    except (LoadError, RunError, DeviceError, MemoryError) as error:
        _note(build, f"It runs on the CPU, as it fails on the GPU: {without_noise(str(error))}")
        return on_cpu
    if gpu < cpu:
        build.compiler.target = replace(build.compiler.target, device=capability)
        build.verification = result
    timings = f"{gpu * 1000:.3g} ms on the GPU and {cpu * 1000:.3g} ms on the CPU"
    _note(build, f"It runs on the {'GPU' if gpu < cpu else 'CPU'}. A usual run took {timings}.")
    return on_gpu if gpu < cpu else on_cpu


def _seconds(engine: Engine, cases: Sequence[Case]) -> float:
    """Times a usual run.

    The cases take turns, as batch sizes do under load: cuDNN pays for each change of shape.
    """
    timings: list[list[float]] = [[] for _ in cases]
    deadline = time.monotonic() + _TIMING_SECONDS
    while len(timings[0]) < 2 or (len(timings[0]) <= _ROUNDS and time.monotonic() < deadline):
        for case, own in zip(cases, timings, strict=True):
            started = time.perf_counter()
            engine.run(case.inputs, case.profiles[0])
            own.append(time.perf_counter() - started)
    return statistics.geometric_mean(statistics.median(own[1:]) for own in timings)


def _note(build: BuildContext, message: str, fix: str | None = None) -> None:
    build.note(Finding("info", "fallback_device", message, fix))
