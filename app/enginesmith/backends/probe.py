"""Finds out what this host can do, by trying it in child processes."""

import os
import subprocess
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from enginesmith.backends.driver import advice
from enginesmith.backends.interface import BackendConfig
from enginesmith.core.targets import Backend, Host, Runtime
from enginesmith.system.frames import read_frame
from enginesmith.system.processes import describe_exit, environment_without_secrets, spawn
from enginesmith.system.settings import Settings

PROBE_SECONDS = 180
# How a line of TensorRT's log begins, if it is an error.
LOGGED_ERROR = "TensorRT error: "
_WITHOUT_ORT_ON_GPU = (
    "So fallback=true uses the CPU. The 'onnxruntime-gpu' extra brings CUDA and cuDNN."
)


@dataclass(frozen=True)
class ProbeTask:
    report: Path
    # None lists the runtimes and GPUs; otherwise a tiny engine is built and run with this.
    trial: BackendConfig | None = None
    backend: Backend = "tensorrt"


def probe_host(settings: Settings) -> Host:
    environment = environment_without_secrets()
    del environment["CUDA_VISIBLE_DEVICES"]
    environment |= {k: v for k, v in os.environ.items() if k == "CUDA_VISIBLE_DEVICES"}
    report, failure = _run_child(None, environment)
    if failure:
        raise RuntimeError(f"The installed runtimes cannot be listed: {failure}")
    host: Host = read_frame(report, Host)
    runtimes = []
    for runtime in host.runtimes:
        # The child lists a runtime for GPUs that is worth a trial as able to run.
        untried = runtime.target.device_kind == "gpu" and runtime.can_run
        runtimes += _try_gpus(runtime, host, settings) if untried else [runtime]
    return replace(host, runtimes=runtimes)


def _try_gpus(runtime: Runtime, host: Host, settings: Settings) -> list[Runtime]:
    failures: dict[str, str | None] = {}
    tried = []
    for gpu in host.gpus:
        if gpu.name not in failures:
            config = BackendConfig.of(settings, gpu=True)
            environment = environment_without_secrets(gpu)
            failures[gpu.name] = _run_child(config, environment, runtime.target.backend)[1]
        if failure := failures[gpu.name]:
            cause = f"{runtime.target} could not run a tiny engine on the {gpu.name} ({failure})."
            fix = _WITHOUT_ORT_ON_GPU
            if runtime.target.backend == "tensorrt":
                fix = advice(gpu, host.driver_version, runtime.target.name)
            tried.append(replace(runtime, can_run=False, cause=cause, fix=fix))
        else:
            tried.append(Runtime(runtime.target.on(gpu), can_build=True, can_run=True, gpu=gpu))
    return list(dict.fromkeys(tried))


def _run_child(
    trial: BackendConfig | None, environment: dict[str, str], backend: Backend = "tensorrt"
) -> tuple[bytes, str | None]:
    """The child's report, and why it failed."""
    with tempfile.TemporaryDirectory(prefix="enginesmith-probe-") as folder:
        trial = trial and replace(trial, cache_dir=Path(folder))
        task = ProbeTask(Path(folder, "report"), trial, backend)
        child = spawn(
            "enginesmith.backends.probe_child",
            task,
            environment=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        try:
            output = child.communicate(timeout=PROBE_SECONDS)[0].decode(errors="replace")
        except subprocess.TimeoutExpired:
            child.kill()
            child.communicate()
            return b"", f"it gave no answer in {PROBE_SECONDS} s"
        if task.report.exists():
            return task.report.read_bytes(), None
        return b"", _failure_in(output.strip().splitlines(), child.returncode)


def _failure_in(lines: list[str], status: int) -> str:
    """An exception may say only "factory function returned nullptr". The log has the reason."""
    errors = [line.removeprefix(LOGGED_ERROR) for line in lines if line.startswith(LOGGED_ERROR)]
    said = lines[-1] if lines and not lines[-1].startswith(LOGGED_ERROR) else ""
    last = said or f"it {describe_exit(status)}"
    logged = f", after: {errors[0][:600]}" if errors and errors[0] not in last else ""
    return last[:600] + logged
