"""Starts enginesmith and its peers on loopback."""

import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import httpx
import psutil

from tests.support.postgres import free_port
from tests.support.service import Service, eventually

ROOT = Path(__file__).parents[1]
PEERS = Path(__file__).with_name("peers")


def running_from(checkout):
    """Returns the variables that make a service run that checkout's code."""
    paths = [str(Path(checkout, "app").absolute()), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


class _Tree:
    def processes(self):
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]


class Enginesmith(_Tree, Service):
    def __init__(self, folder, grpc=False, **settings):
        self.grpc_port = free_port() if grpc else None
        super().__init__(folder, **{"workers": None, "grpc_port": self.grpc_port, **settings})

    def __exit__(self, *_):
        self.stop()


class Peer(_Tree):
    def __init__(self, folder, command, health_path, environment=None):
        """`command` is a function of the port."""
        folder.mkdir(parents=True, exist_ok=True)
        self.port, self._log, self._health_path = free_port(), folder / "log", health_path
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                command(str(self.port)),
                env=os.environ | (environment or {}),
                cwd=folder,
                stdout=log,
                stderr=subprocess.STDOUT,
                process_group=0,
            )

    def __enter__(self):
        try:
            self.wait_until_ready()
        except BaseException:
            self.__exit__()
            raise
        return self

    def wait_until_ready(self):
        def is_ready():
            assert self.process.poll() is None, self._log.read_text()[-3000:]
            with suppress(httpx.TransportError):
                url = f"http://127.0.0.1:{self.port}{self._health_path}"
                return httpx.get(url, trust_env=False, verify=False).is_success

        eventually(is_ready, 300)

    def __exit__(self, *_):
        tree = self.processes() if self.process.poll() is None else []
        self.process.send_signal(signal.SIGINT)
        for process in psutil.wait_procs(tree, timeout=3)[1]:
            with suppress(psutil.Error):
                process.kill()


def python_peer(python, folder, name, model, shape):
    """One of the scripts in peers/, serving `model`, whose one input has `shape` per row."""
    arguments = [str(model), json.dumps(shape)]
    health = {"mosec": "/metrics", "litserve": "/health", "fastapi": "/openapi.json"}[name]
    script = PEERS / f"with_{name}.py"
    return Peer(folder, lambda port: [python, script, port, *arguments], health)


def http_alone(folder, processes):
    script = PEERS / "http_alone.py"
    return Peer(folder, lambda port: [sys.executable, script, port, str(processes)], "/")


def minimal_server(folder, service, build):
    """Serves the engine that `service` built, with as many API processes."""
    module = [sys.executable, "-m", "benchmarks.peers.minimal_server"]
    arguments = [str(len(service.children("api.main"))), service.data_dir, build["id"]]
    paths = {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    return Peer(folder, lambda port: [*module, port, *arguments], "/", paths)


def native_triton(site_packages, folder, service, build, models):
    """Starts Triton on our native backend. `models` maps names to instances and batch limits."""
    for name, (instances, most_rows) in models.items():
        _write_native_model(folder, name, service, build, instances, most_rows)
    home = Path(site_packages, "pytriton", "tritonserver")
    return _start_triton(home, folder, [], _add_native_backend(folder))


def triton(site_packages, folder, models, http_threads=8):
    """Starts Triton's Python backend.

    `models` maps each name to its build, its file, its instance count and our data folder.
    """
    for name, model in models.items():
        _write_triton_model(folder / "models" / name, **model)
    memory = "--backend-config=python,shm-default-byte-size=134217728"
    return python_triton(site_packages, folder, [f"--http-thread-count={http_threads}", memory])


def chained_triton(site_packages, folder, service, builds, scripts, most_rows):
    """Starts Triton with `builds`, and with models that call them in turn.

    Those are "ensemble", and the BLS `scripts`: by name, their instances and whether they join
    their requests into one call. Each output must have the name of the next build's input.
    """
    signatures, environment = {}, {}
    for name, build in builds.items():
        signatures[name] = _stored(service, build)[0].signature
        if build["backend"] == "tensorrt":
            _write_native_model(folder, name, service, build, 2, most_rows)
            environment = environment or _add_native_backend(folder)
        else:
            _write_triton_model(folder / "models" / name, service, build, 1)
    first, *_, last = signatures.values()
    whole = replace(first, outputs=last.outputs)
    steps = [(name, signature.outputs[0].name) for name, signature in signatures.items()]
    for name, (instances, joins) in scripts.items():
        # A smaller batch leaves requests for the other instances.
        _write_triton_config(model := folder / "models" / name, "python", whole, instances, 32)
        shutil.copy(PEERS / "triton_bls.py", model / "1" / "model.py")
        setup = {"steps": steps, "joins": joins}
        (model / "1" / "setup.json").write_text(json.dumps(setup))
    _write_ensemble(folder / "models" / "ensemble", whole, signatures, most_rows)
    memory = "--backend-config=python,shm-default-byte-size=50331648"
    return python_triton(
        site_packages, folder, [memory, "--model-load-thread-count=8"], environment
    )


def python_triton(site_packages, folder, flags, environment=None):
    """Starts Triton with its Python backend, on the repository `models` in `folder`."""
    home = Path(site_packages, "pytriton", "tritonserver")
    stub = f"python_backend_stubs/{sysconfig.get_python_version()}/triton_python_backend_stub"
    placed = home / "backends" / "python" / Path(stub).name
    placed.unlink(missing_ok=True)  # A stub of the last server may still be running from it.
    shutil.copy(home / stub, placed)
    placed.chmod(0o755)
    (folder / "backends").mkdir(parents=True, exist_ok=True)
    (folder / "backends" / "python").symlink_to(placed.parent.absolute())
    libraries = [sysconfig.get_config_var("LIBDIR"), os.environ.get("LD_LIBRARY_PATH")]
    paths = {
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, libraries)),
        "PEER_PATH": json.dumps([str(ROOT), str(ROOT / "app"), *sys.path]),
    }
    return _start_triton(home, folder, flags, paths | (environment or {}))


def _add_native_backend(folder):
    """Compiles the backend, and returns the variables that it needs."""
    library = folder / "backends" / "native" / "libtriton_native.so"
    library.parent.mkdir(parents=True)
    source = PEERS / "native_backend.c"
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True)
    return {
        "NATIVE_PYTHON": str(Path(*sysconfig.get_config_vars("LIBDIR", "INSTSONAME"))),
        "NATIVE_TABLE": str(folder / "table"),
        # Freed memory is kept, as in our own processes.
        "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
        "MALLOC_TRIM_THRESHOLD_": str(256 * 2**20),
    }


def _write_native_model(folder, name, service, build, instances, most_rows):
    model, (stored, _, _) = folder / "models" / name, _stored(service, build)
    _write_triton_config(model, "native", stored.signature, instances, most_rows)
    (model / "setup.py").write_text(
        f"import sys; sys.path[:0] = {[str(ROOT), *sys.path]!r}\n"
        "from benchmarks.raw_lanes import write_table\n"
        f"write_table({str(service.data_dir)!r}, {build['id']!r}, {str(folder / 'table')!r})\n"
    )


def _start_triton(home, folder, flags, environment):
    program, grpc_port = home / "bin" / "tritonserver", free_port()
    program.chmod(0o755)

    def command(port):
        return [
            program,
            f"--model-repository={folder / 'models'}",
            f"--backend-directory={folder / 'backends'}",
            "--http-address=127.0.0.1",
            f"--http-port={port}",
            "--grpc-address=127.0.0.1",
            f"--grpc-port={grpc_port}",
            *(f"--allow-{other}=false" for other in ("metrics", "vertex-ai", "sagemaker")),
            *flags,
        ]

    # Triton imports NumPy from the first Python on the path, and ignores PYTHONPATH.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    peer = Peer(folder, command, "/v2/health/ready", environment | {"PATH": path})
    peer.grpc_port = grpc_port
    return peer


def _stored(service, build):
    """Returns the build's record, its engine's file, and the folder of compiled kernels."""
    from enginesmith.catalog import Catalog
    from enginesmith.system.settings import load_settings

    settings = load_settings({}, data_dir=str(service.data_dir))
    catalog = Catalog(settings)
    stored = catalog.builds.get(build["id"])
    return stored, catalog.blobs.store.local_path(stored.artifacts.engine), settings.cache_path


def _write_triton_model(folder, service, build, instances):
    """Serves the engine that `service` built, with the same warm shapes and compiled kernels."""
    import msgspec

    stored, engine, cache_dir = _stored(service, build)
    ranges = next(iter(stored.signature.profiles[0].inputs.values()))
    _write_triton_config(folder, "python", stored.signature, instances, ranges.max[0])
    shutil.copy(PEERS / "triton_model.py", folder / "1" / "model.py")
    setup = {
        "backend": stored.backend,
        "engine": engine,
        "signature": stored.signature,
        "cache_dir": cache_dir,
    }
    (folder / "1" / "setup.json").write_bytes(msgspec.json.encode(setup, enc_hook=str))


def _write_triton_config(folder, backend, signature, instances, most_rows):
    (folder / "1").mkdir(parents=True)
    (folder / "config.pbtxt").write_text(f"""
        backend: "{backend}"
        dynamic_batching {{}}
        instance_group [{{count: {instances} kind: KIND_CPU}}]
        {_interface(signature, most_rows)}
    """)


def _write_ensemble(folder, whole, signatures, most_rows):
    def mapped(side, specs):
        return " ".join(f'{side} {{key: "{s.name}" value: "{s.name}"}}' for s in specs)

    steps = ", ".join(
        f'{{model_name: "{name}" model_version: -1 '
        f"{mapped('input_map', one.inputs)} {mapped('output_map', one.outputs)}}}"
        for name, one in signatures.items()
    )
    (folder / "1").mkdir(parents=True)
    (folder / "config.pbtxt").write_text(f"""
        platform: "ensemble"
        ensemble_scheduling {{step [{steps}]}}
        {_interface(whole, most_rows)}
    """)


def _interface(signature, most_rows):
    def tensors(specs):
        return ", ".join(
            f'{{name: "{s.name}" data_type: TYPE_{s.datatype} dims: {list(s.shape[1:])}}}'
            for s in specs
        )

    sides = f"input [{tensors(signature.inputs)}] output [{tensors(signature.outputs)}]"
    return f"max_batch_size: {most_rows} {sides}"
