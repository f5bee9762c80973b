"""The images' locks against pyproject.toml. `make lock` mends a failure."""

import re
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.programs import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
LOCKED = {
    "common": PROJECT["dependencies"] + EXTRAS["postgres"] + EXTRAS["s3"],
    "tensorrt": EXTRAS["tensorrt"],
    "rtx": EXTRAS["rtx"],
}


def read_pins(lock):
    """Anything but a hashed pin, such as an index's address or a path, fails."""
    text = (ROOT / "docker" / "requirements" / f"{lock}.txt").read_text()
    pins = {}
    for line in text.replace("\\\n", "").splitlines():
        pin = re.fullmatch(r"([\w.-]+)==([\w.]+)( +--hash=sha256:[0-9a-f]{64})+", line)
        assert pin, line
        pins[pin[1]] = pin[2]
    return pins


@pytest.mark.parametrize("lock", LOCKED)
def test_a_lock_satisfies_the_project(lock):
    pins = read_pins(lock)
    for requirement in map(Requirement, LOCKED[lock]):
        version = pins.get(canonicalize_name(requirement.name))
        assert version, f"{requirement} is not locked; run `make lock`"
        assert version in requirement.specifier, f"{requirement} is locked at {version}"
