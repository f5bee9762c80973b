"""The images that `make test-image` has built, run by Docker or Podman."""

import json
import os
import re
import shlex
import subprocess
from contextlib import suppress

import httpx

from tests.support.programs import ROOT
from tests.support.service import eventually

KEY = "a-key-for-the-tests"


def docker(*arguments, check=True):
    command = [*shlex.split(os.environ["TEST_IMAGE_DOCKER"]), *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert not (check and result.returncode), result.stdout + result.stderr
    return result


class Container:
    """One that serves on `port` of this host."""

    def __init__(self, name, port):
        self.name, self.url = name, f"http://127.0.0.1:{port}"
        eventually(self._is_ready)

    @property
    def details(self):
        return json.loads(docker("container", "inspect", self.name).stdout)[0]

    @property
    def log(self):
        result = docker("logs", self.name)
        return result.stdout + result.stderr

    def run(self, *command, check=True):
        return docker("exec", self.name, *command, check=check)

    def request(self, method, path, **options):
        headers = {"Authorization": f"Bearer {KEY}"}
        with httpx.Client(headers=headers, trust_env=False, timeout=120) as client:
            return client.request(method, self.url + path, **options)

    def upload(self, *flags):
        return self._readme_call(0, flags)

    def infer(self):
        return self._readme_call(1, ())

    def _readme_call(self, number, flags):
        calls = re.findall(r"^curl .*", (ROOT / "README.md").read_text(), re.MULTILINE)
        command = shlex.split(calls[number].replace("localhost:8000", self.url))
        command += ["--silent", "--noproxy", "*", "--header", f"Authorization: Bearer {KEY}"]
        return json.loads(subprocess.check_output([*command, *flags], cwd=ROOT))

    def _is_ready(self):
        assert self.details["State"]["Running"], self.log
        with suppress(httpx.TransportError):
            return self.request("GET", "/health/ready").is_success
