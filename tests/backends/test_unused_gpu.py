"""A GPU that is present and not used. CUDA's listing and nvidia-smi are stand-ins."""

import os
from pathlib import Path
from unittest.mock import Mock

import pytest

from enginesmith.backends.cuda import bindings
from enginesmith.backends.driver import advice
from enginesmith.backends.probe import probe_host
from enginesmith.core.targets import Gpu
from enginesmith.system.settings import Settings
from tests.support import models
from tests.support.operations import log_of
from tests.support.packages import require
from tests.support.service import Service

MISMATCH = "Failed to initialize NVML: Driver/library version mismatch"
# As standard TensorRT does when its CUDA is newer than the driver.
TENSORRT_THAT_CANNOT_START = """
from tensorrt_rtx import *
from tensorrt_rtx import ILogger

__version__ = "11.4.0"

def Builder(logger):
    logger.log(ILogger.Severity.ERROR, "CUDA initialization failure with error: 35")
    raise TypeError("pybind11::init(): factory function returned nullptr")
"""


@pytest.fixture(autouse=True)
def nvidia_smi(tmp_path, monkeypatch):
    def says(text):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{text}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    require("tensorrt_rtx")
    says("570.86.15")
    modules = [tmp_path, Path(__file__).with_name("stand_in"), os.environ.get("PYTHONPATH", "")]
    monkeypatch.setenv("PYTHONPATH", ":".join(map(str, modules)).rstrip(":"))
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return says


def test_it_is_said_at_the_start_in_system_and_on_each_build(tmp_path):
    with Service(tmp_path / "service") as service:
        system = service.http.get("/system").json()
        (warning,) = system["warnings"]
        assert (system["driver_version"], warning["code"]) == ("570.86.15", "gpu_unused")
        assert "570.86.15" in warning["message"]
        assert "NVIDIA L4 (TensorRT cannot load the engine" in warning["message"]
        assert "EDITION=tensorrt-cu12" in warning["fix"]
        (line,) = [line for line in service.log.splitlines() if warning["message"] in line]
        assert "WARNING" in line.upper()

        built, reused = (service.deploy(models.scale()) for _ in range(2))
        assert (built["device"], built["findings"].count(warning)) == ("cpu", 1)
        assert reused["findings"] == built["findings"]

        service.environment["CUDA_VISIBLE_DEVICES"] = ""
        service.environment["CUDA_STAND_IN_ERROR"] = "CUDA_ERROR_NO_DEVICE"
        service.restart()
        assert service.http.get("/system").json()["warnings"] == []
        later = service.deploy(models.scale())
        assert "Reusing" in log_of(service, later)
        assert later["findings"] == [one for one in built["findings"] if one != warning]


def test_the_reason_that_tensorrt_only_logs_is_given(tmp_path):
    (tmp_path / "tensorrt.py").write_text(TENSORRT_THAT_CANNOT_START)
    (warning,) = probe_host(Settings()).warnings
    assert "nullptr, after: CUDA initialization failure with error: 35" in warning.message


@pytest.mark.parametrize(
    ("error", "answer", "is_present"),
    [
        ("CUDA_ERROR_SYSTEM_DRIVER_MISMATCH", MISMATCH, True),
        ("CUDA_ERROR_STUB_LIBRARY", "580.65.06", True),
        ("CUDA_ERROR_NO_DEVICE", "No devices were found", False),
    ],
)
def test_a_gpu_that_cuda_cannot_list(nvidia_smi, monkeypatch, error, answer, is_present):
    nvidia_smi(answer)
    monkeypatch.setenv("CUDA_STAND_IN_ERROR", error)
    warnings = probe_host(Settings()).warnings
    assert [error in warning.message for warning in warnings] == [True] * is_present


@pytest.mark.parametrize(
    ("capability", "driver", "installed", "cuda", "advised"),
    [
        ("7.0", "580.65.06", "tensorrt", 13, "needs compute capability 7.5"),
        ("8.0", "525.60.13", "tensorrt", 12, "Update the driver"),
        ("8.0", "535.54.03", "tensorrt", 13, "EDITION=tensorrt-cu12'"),
        ("8.0", "535.54.03", "tensorrt", 12, "free memory"),
        ("7.5", "535.54.03", "tensorrt-rtx", 12, "EDITION=tensorrt-cu12'"),
        ("8.9", "535.54.03", "tensorrt-rtx", 13, "EDITION=tensorrt-cu12'"),
        ("9.0", "580.65.06", "tensorrt-rtx", 13, "EDITION=tensorrt'"),
        ("12.0", None, None, 13, "EDITION=tensorrt'"),
        ("12.0", "580.65.06", "tensorrt", 13, "free memory"),
    ],
)
def test_advice(tmp_path, monkeypatch, capability, driver, installed, cuda, advised):
    (tmp_path / f"{installed}_cu{cuda}-1.dist-info".replace("-rtx", "_rtx")).mkdir()
    monkeypatch.setattr("sys.path", [str(tmp_path)])
    said = advice(Gpu(0, "GPU-0", "A GPU", capability, 2**34), driver, installed)
    assert advised in said
    assert ("CUDA 13 needs" in said) == (cuda == 13 and driver == "535.54.03")


@pytest.mark.parametrize("suffix", ["_v2", ""], ids=["cuda-12", "cuda-13"])
def test_a_mig_slice_is_known_by_its_own_id(monkeypatch, suffix):
    """Children get that id as CUDA_VISIBLE_DEVICES, and see no device under the GPU's."""
    driver = Mock()
    del driver.cuDeviceGetUuid_v2
    for call in ("cuInit", "cuDeviceGetCount", "cuDeviceGet", "cuDeviceGetAttribute"):
        getattr(driver, call).return_value = (0, 1)
    driver.cuDeviceTotalMem.return_value = (0, 2**32)
    driver.cuDeviceGetName.return_value = (0, b"NVIDIA A100-SXM4-40GB MIG 1g.5gb")
    driver.cuDeviceGetUuid.return_value = (0, Mock(bytes=bytes(16)))
    setattr(driver, f"cuDeviceGetUuid{suffix}", lambda _: (0, Mock(bytes=b"\xaa" * 16)))
    monkeypatch.setattr(bindings, "driver", driver)
    assert [gpu.uuid for gpu in bindings.list_gpus()] == ["MIG-aaaaaaaa-aaaa-aaaa-aaaa-" + "a" * 12]
