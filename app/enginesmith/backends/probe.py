"""Finds out what this host can do, by trying it in child processes."""

import os
import tempfile
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from enginesmith.backends.driver import advice
from enginesmith.backends.interface import BackendConfig
from enginesmith.core.targets import PYTHON, Backend, Host, Runtime
from enginesmith.system.children import Child, ChildEnded
from enginesmith.system.processes import environment_without_secrets
from enginesmith.system.settings import Settings

PROBE_SECONDS = 180
# How a line of TensorRT's log begins, if it is an error.
LOGGED_ERROR = "TensorRT error: "
_WITHOUT_ORT_ON_GPU = (
    "So fallback=true uses the CPU. The 'onnxruntime-gpu' extra brings CUDA and cuDNN."
)


@dataclass(frozen=True)
class ProbeTask:
    folder: Path
    # None lists the runtimes and GPUs; otherwise a tiny engine is built and run with this.
    config: BackendConfig | None = None
    backend: Backend = "tensorrt"


def probe_host(settings: Settings) -> Host:
    environment = environment_without_secrets()
    del environment["CUDA_VISIBLE_DEVICES"]
    environment |= {k: v for k, v in os.environ.items() if k == "CUDA_VISIBLE_DEVICES"}
    host, failure = _run_child(None, environment)
    if host is None:
        raise RuntimeError(f"The installed runtimes cannot be listed: {failure}")
    runtimes = []
    for runtime in host.runtimes:
        # The child lists a runtime for GPUs that is worth trying as able to run.
        untried = runtime.target.device_kind == "gpu" and runtime.can_run
        runtimes += _try_gpus(runtime, host, settings) if untried else [runtime]
    if settings.pipelines:
        runtimes.append(Runtime(PYTHON, can_build=True, can_run=True))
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
    config: BackendConfig | None, environment: dict[str, str], backend: Backend = "tensorrt"
) -> tuple[Host | None, str | None]:
    """Gives the host, if the child was to list it, and the reason if the child failed."""
    with (
        tempfile.TemporaryDirectory(prefix="enginesmith-probe-") as folder,
        tempfile.TemporaryFile() as log,
    ):
        task = ProbeTask(Path(folder), config and replace(config, cache_dir=Path(folder)), backend)
        module = "enginesmith.backends.probe_child"
        with closing(Child(module, task, Host | None, environment, log, log)) as child:
            try:
                return child.receive(PROBE_SECONDS), None
            except TimeoutError:
                return None, f"it gave no answer in {PROBE_SECONDS} s"
            except ChildEnded as ended:
                log.seek(0)
                lines = log.read().decode(errors="replace").strip().splitlines()
                return None, _failure_in(lines, ended)


def _failure_in(lines: list[str], ended: ChildEnded) -> str:
    """Finds the reason in the log, as an exception may say only that a factory gave nullptr."""
    errors = [line.removeprefix(LOGGED_ERROR) for line in lines if line.startswith(LOGGED_ERROR)]
    said = lines[-1] if lines and not lines[-1].startswith(LOGGED_ERROR) else ""
    last = said or f"it {ended}"
    logged = f", after: {errors[0][:600]}" if errors and errors[0] not in last else ""
    return last[:600] + logged
