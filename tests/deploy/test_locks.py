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
    "common": PROJECT["dependencies"] + EXTRAS["otel"] + EXTRAS["postgres"] + EXTRAS["s3"],
    "tensorrt": EXTRAS["tensorrt"] + EXTRAS["onnxruntime-gpu"],
    "rtx": EXTRAS["rtx"] + EXTRAS["onnxruntime-gpu"],
    "tensorrt-cu12": EXTRAS["tensorrt-cu12"],
    "rtx-cu12": EXTRAS["rtx-cu12"],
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


@pytest.mark.parametrize("edition", ["tensorrt", "rtx", "tensorrt-cu12", "rtx-cu12"])
def test_an_edition_has_one_cuda_and_the_common_versions(edition):
    common, own = read_pins("common"), read_pins(edition)
    cuda = "12" if edition.endswith("-cu12") else "13"
    assert set(re.findall(r"-cu(\d+)", " ".join(own))) == {cuda}
    assert own.pop("cuda-bindings", common["cuda-bindings"]).startswith(f"{cuda}.")
    common["onnxruntime-gpu"] = common["onnxruntime"]
    assert own == {name: common.get(name, version) for name, version in own.items()}
