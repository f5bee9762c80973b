"""compose.yaml with the CPU image: an API, a worker and Postgres."""

import os
import subprocess

import pytest

from tests.image.containers import KEY, Container, docker
from tests.support.programs import ROOT, free_ports, program
from tests.support.service import eventually, unique_name


@pytest.fixture
def project(tmp_path):
    name, (port,) = unique_name(), free_ports(1)
    built = tmp_path / "built.yaml"
    built.write_text(
        "services: {api: {image: 'enginesmith-test:cpu'}, worker: {image: 'enginesmith-test:cpu'}}"
    )
    files = (ROOT / "compose.yaml", ROOT / "docker" / "compose.cpu.yaml", built)
    command = [program("docker-compose"), f"--project-name={name}", "--env-file=/dev/null"]
    command += [f"--file={file}" for file in files]
    variables = {
        "ENGINESMITH_ADMIN_KEYS": KEY,
        "POSTGRES_PASSWORD": "p@ss/word#",
        "PUBLISH": f"127.0.0.1:{port}",
    }

    def compose(*arguments):
        subprocess.run([*command, *arguments], env=os.environ | variables, check=True)

    yield compose, name, port
    compose("logs")  # Shown if the test has failed.
    compose("down", "--volumes")


def test_a_worker_builds_and_the_volumes_outlive_the_containers(project):
    compose, name, port = project
    compose("up", "--detach", "--no-build")
    api = Container(f"{name}-api-1", port)
    assert api.upload()["build"]["verification"]["passed"]
    outputs = api.infer()["outputs"]
    eventually(lambda: "succeeded" in docker("logs", f"{name}-worker-1").stderr)
    query = ("psql", "--username=enginesmith", "--tuples-only", "-c", "SELECT name FROM models")
    assert docker("exec", f"{name}-postgres-1", *query).stdout.strip() == "classifier"

    compose("stop")
    codes = ("inspect", "--format={{.State.ExitCode}}", f"{name}-api-1", f"{name}-worker-1")
    assert docker(*codes).stdout.split() == ["0", "0"]
    compose("down")
    compose("up", "--detach", "--no-build")
    assert Container(f"{name}-api-1", port).infer()["outputs"] == outputs
