"""The Compose files as Compose reads them, and the image's health check. No container runs."""

import json
import subprocess
import sys

import pytest

from enginesmith.system.settings import load_settings
from tests.support.programs import ROOT, free_ports, program

KEYS = {"ENGINESMITH_ADMIN_KEYS": "one,two", "POSTGRES_PASSWORD": "p@ss/word#"}


@pytest.fixture
def config(tmp_path):
    def run(*overrides, variables=KEYS):
        files = [f"--file={ROOT / name}" for name in ("compose.yaml", *overrides)]
        # Neither the developer's engine nor their .env is within reach.
        apart = {"HOME": str(tmp_path), "DOCKER_HOST": f"unix://{tmp_path.parent}/none"}
        return subprocess.run(
            [program("docker-compose"), *files, "--env-file=/dev/null", "config", "--format=json"],
            env=apart | variables,
            capture_output=True,
            text=True,
        )

    return run


@pytest.mark.parametrize(
    ("target", "overrides", "drivers"),
    [
        ("gpu", [], ["nvidia"]),
        ("cpu", ["docker/compose.cpu.yaml"], []),
        ("gpu", ["docker/compose.grpc.yaml"], ["nvidia"]),
    ],
)
def test_the_api_and_worker_share_a_database_and_blobs(config, target, overrides, drivers):
    result = config(*overrides)
    assert (result.returncode, result.stderr) == (0, "")
    services = json.loads(result.stdout)["services"]
    api, worker = services["api"], services["worker"]
    for service in (api, worker):
        assert (service["build"]["context"], service["build"]["target"]) == (str(ROOT), target)
        reserved = service.get("deploy", {}).get("resources", {}).get("reservations", {})
        assert [device["driver"] for device in reserved.get("devices", [])] == drivers
        assert service["environment"]["PGPASSWORD"] == KEYS["POSTGRES_PASSWORD"]
    assert api["volumes"] == worker["volumes"]
    assert "ports" not in services["postgres"]
    serving, building = load_settings(api["environment"]), load_settings(worker["environment"])
    assert serving.database_url == building.database_url
    assert (serving.admin_keys, building.admin_keys) == (("one", "two"), ())


@pytest.mark.parametrize("name", KEYS)
def test_it_does_not_start_without_its_keys(config, name):
    result = config(variables=KEYS | {name: ""})
    assert result.returncode != 0
    assert name in result.stderr


def test_the_health_check_passes_only_while_the_service_answers(service):
    def check(port):
        command = [sys.executable, ROOT / "docker" / "healthcheck.py"]
        return subprocess.run(command, env={"ENGINESMITH_PORT": str(port)}).returncode

    assert check(service.port) == 0
    assert check(*free_ports(1)) == 1
