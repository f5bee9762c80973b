"""Starts enginesmith and its peers on loopback."""

import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

from tests.support.postgres import free_port
from tests.support.service import Service, eventually

ROOT = Path(__file__).parents[1]
PEERS = Path(__file__).with_name("peers")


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
        def is_ready():
            assert self.process.poll() is None, self._log.read_text()[-3000:]
            with suppress(httpx.TransportError):
                url = f"http://127.0.0.1:{self.port}{self._health_path}"
                return httpx.get(url, trust_env=False, verify=False).is_success

        try:
            eventually(is_ready, 300)
        except BaseException:
            self.__exit__()
            raise
        return self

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


def triton(site_packages, folder, models, http_threads=8):
    """`models` maps each name to its build, its file, its instance count and our data folder."""
    home = Path(site_packages, "pytriton", "tritonserver")
    stub = f"python_backend_stubs/{sysconfig.get_python_version()}/triton_python_backend_stub"
    placed = home / "backends" / "python" / Path(stub).name
    placed.unlink(missing_ok=True)  # A stub of the last server may still be running from it.
    shutil.copy(home / stub, placed)
    for program in (*home.glob("bin/*"), placed):
        program.chmod(0o755)
    for name, model in models.items():
        _write_triton_model(folder / "models" / name, **model)
    libraries = [sysconfig.get_config_var("LIBDIR"), os.environ.get("LD_LIBRARY_PATH")]

    grpc_port = free_port()

    def command(port):
        return [
            home / "bin" / "tritonserver",
            f"--model-repository={folder / 'models'}",
            f"--backend-directory={home / 'backends'}",
            "--http-address=127.0.0.1",
            f"--http-port={port}",
            f"--http-thread-count={http_threads}",
            "--grpc-address=127.0.0.1",
            f"--grpc-port={grpc_port}",
            *(f"--allow-{other}=false" for other in ("metrics", "vertex-ai", "sagemaker")),
            "--backend-config=python,shm-default-byte-size=134217728",
        ]

    environment = {
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, libraries)),
        # Triton imports NumPy from the first Python on the path, and ignores PYTHONPATH.
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
    }
    peer = Peer(folder, command, "/v2/health/ready", environment)
    peer.grpc_port = grpc_port
    return peer


def _write_triton_model(folder, service, build, instances):
    """The engine that `service` built, with the same warm shapes and compiled kernels."""
    import msgspec

    from enginesmith.catalog import Catalog
    from enginesmith.system.settings import load_settings

    settings = load_settings({}, data_dir=str(service.data_dir))
    catalog = Catalog(settings)
    stored = catalog.builds.get(build["id"])
    (folder / "1").mkdir(parents=True)
    shutil.copy(PEERS / "triton_model.py", folder / "1" / "model.py")
    setup = {
        "path": [str(ROOT / "app"), *sys.path],
        "backend": stored.backend,
        "engine": catalog.blobs.store.local_path(stored.artifacts.engine),
        "signature": stored.signature,
        "cache_dir": settings.cache_path,
    }
    (folder / "1" / "setup.json").write_bytes(msgspec.json.encode(setup, enc_hook=str))

    def tensors(specs):
        return ", ".join(
            f'{{name: "{s.name}" data_type: TYPE_{s.datatype} dims: {list(s.shape[1:])}}}'
            for s in specs
        )

    ranges = next(iter(stored.signature.profiles[0].inputs.values()))
    (folder / "config.pbtxt").write_text(f"""
        backend: "python"
        max_batch_size: {ranges.max[0]}
        dynamic_batching {{}}
        instance_group [{{count: {instances} kind: KIND_CPU}}]
        input [{tensors(stored.signature.inputs)}]
        output [{tensors(stored.signature.outputs)}]
    """)
