import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

from enginesmith import __version__


def selftest(*flags, **variables):
    command = [sys.executable, "-m", "enginesmith", "selftest", *flags]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    assert done.returncode == 0
    return done.stdout


def test_with_no_gpu_it_tests_onnx_runtime_and_leaves_a_real_services_data_alone(tmp_path):
    report = selftest(CUDA_VISIBLE_DEVICES="", ENGINESMITH_DATA_DIR=str(tmp_path / "data"))
    assert f"- enginesmith: {__version__}" in report
    assert "- GPUs: none" in report
    assert report.count("| works | onnxruntime on the CPU") == 14
    assert not (tmp_path / "data").exists()


@pytest.mark.gpu
def test_on_a_gpu_every_check_works_on_tensorrt_or_is_known_to_be_missing():
    checks = json.loads(selftest("--json"))["checks"]
    missing = {one["check"] for one in checks if one["outcome"] != "works"}
    not_in_rtx = {"NonZero", "NonZero inside", "NonMaxSuppression"}
    assert missing == (set() if find_spec("tensorrt") else not_in_rtx)
    assert all("tensorrt" in one["detail"].lower() for one in checks)
