"""Nothing reports to anyone."""

import os
import subprocess
import sys

import pytest

from tests.support.models import scale
from tests.support.operations import NO_GPU, factor_of
from tests.support.service import Service

# Runs in every process. It notes each address that Python looks up or connects to and, as a
# monitoring agent would, installs a global OpenTelemetry provider, which notes its use.
WITNESS = """
import sys

def note(*words):
    with open({notes!r}, "a") as notes:
        print(*words, file=notes)

def audit(event, arguments):
    is_remote = event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple)
    if is_remote or (event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1"):
        note(event, arguments)

sys.addaudithook(audit)
if sys.orig_argv[-1] == "enginesmith.api.main":
    from opentelemetry import trace

    class Provider(trace.TracerProvider):
        def get_tracer(self, name, *_, **__):
            note("traced by", name)
            return trace.NoOpTracer()

    trace.set_tracer_provider(Provider())
    note("watching")
"""


def test_no_process_connects_anywhere_or_feeds_opentelemetry(tmp_path):
    pytest.importorskip("opentelemetry", reason="this FastAPI has no telemetry")
    notes, home = tmp_path / "notes", tmp_path / "home"
    home.mkdir()
    (tmp_path / "sitecustomize.py").write_text(WITNESS.format(notes=str(notes)))
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    with Service(tmp_path, environment=NO_GPU | {"PYTHONPATH": path, "HOME": str(home)}) as service:
        assert factor_of(service, service.deploy(scale())["model"]) == 2
        sockets = [one for child in service.children() for one in child.net_connections()]
    assert {one.laddr.port for one in sockets} == {service.port}
    assert notes.read_text() == "watching\n"
    # ONNX Runtime's telemetry keeps its queue and a device id there.
    assert list(home.iterdir()) == []


def test_onnx_runtime_s_telemetry_is_off_whatever_the_environment_says():
    show = "import os, enginesmith; print(os.environ['ORT_DISABLE_TELEMETRY'])"
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "0"}
    assert subprocess.check_output([sys.executable, "-c", show], env=environment) == b"1\n"
