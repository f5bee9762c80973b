"""What `make install` asks of pip, with stand-ins for nvidia-smi and for pip."""

import os
import re
import subprocess
import tomllib

import pytest

from tests.support import missing
from tests.support.programs import ROOT
from tests.support.service import PATIENCE

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
STANDARD = ["tensorrt", "tensorrt_cu13", "tensorrt_cu13_bindings", "tensorrt_cu13_libs"]
STANDARD_12 = ["tensorrt_cu12", "tensorrt_cu12_bindings", "tensorrt_cu12_libs"]
RTX = ["tensorrt_rtx", "tensorrt_rtx_cu13", "tensorrt_rtx_cu13_bindings", "tensorrt_rtx_cu13_libs"]
BOTH_ORTS = ["onnxruntime", "onnxruntime_gpu"]
L4, OLD_L4 = "8.9, 580.65.06", "8.9, 535.261.03"
BROKEN = "Failed to initialize NVML: Driver/library version mismatch\nNVML library version: 580.65"


class Installation:
    def __init__(self, folder):
        self.folder = folder
        self.calls = folder / "calls"
        self.script("pip", f'echo "$@" >>{self.calls}')

    def holds(self, packages):
        for name in packages:
            (self.folder / f"lib/python3.12/site-packages/{name}-1.0.dist-info").mkdir(parents=True)

    def make(self, gpus, *arguments, **environment):
        """The packages that it removed, and the extras that it then installed, in order."""
        self.script("nvidia-smi", f"echo '{gpus}'" if gpus else "exit 127")
        self.calls.write_text("")
        subprocess.run(
            ["make", "install", f"VENV={self.folder}", *arguments],
            cwd=ROOT,
            env={"PATH": f"{self.folder}/bin:{os.environ['PATH']}", **environment},
            check=True,
            capture_output=True,
            text=True,
        )
        calls = self.calls.read_text()
        removed = re.match(r"(?:uninstall --quiet --yes (.*))?", calls)[1] or ""
        extras = re.findall(r"\.\[(.*)\]", calls)
        assert {name for names in extras for name in names.split(",")} <= set(EXTRAS)
        return sorted(removed.split()), extras

    def script(self, name, text):
        path = self.folder / "bin" / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"#!/bin/sh\n{text}\n")
        path.chmod(0o755)


@pytest.fixture
def venv(tmp_path):
    return Installation(tmp_path)


@pytest.mark.parametrize(
    ("gpus", "extras"),
    [
        (None, ["rtx"]),
        (BROKEN, ["rtx"]),
        ("No devices were found", ["rtx"]),
        ("7.5, 535.261.03", ["tensorrt-cu12"]),
        ("8.6, 575.57.08", ["tensorrt-cu12"]),
        ("8.6, 580.65.06", ["tensorrt", "onnxruntime-gpu"]),
        ("12.0, 590.44.01", ["tensorrt", "onnxruntime-gpu"]),
        ("6.1, 580.65.06\n9.0, 580.65.06", ["tensorrt", "onnxruntime-gpu"]),
        ("7.0, 580.65.06", ["rtx"]),
        ("7.0, 550.54.15", ["rtx-cu12"]),
    ],
)
def test_the_wheels_follow_the_gpu_and_its_driver(venv, gpus, extras):
    assert venv.make(gpus) == ([], extras)


def test_the_long_download_of_standard_tensorrt_shows_its_progress(venv):
    shown, temporary = venv.folder / "shown", venv.folder / "temporary"
    temporary.mkdir()
    # As NVIDIA's stub does, it writes in silence. It fails once that has been shown.
    download = 'head -c 6000000 /dev/urandom >"$TMPDIR/wheel"'
    venv.script(
        "pip", f"{download}; until grep -q '6 MB so far' {shown}; do sleep 0.05; done; false"
    )
    with shown.open("w") as output:
        ended = subprocess.run(
            ["make", "install", f"VENV={venv.folder}", "EDITION=tensorrt", "PROGRESS_SECONDS=0.05"],
            cwd=ROOT,
            env={"PATH": os.environ["PATH"], "TMPDIR": str(temporary)},
            stdout=output,
            timeout=PATIENCE,
        )
    assert ended.returncode
    assert not list(temporary.iterdir())


def test_a_t4_is_supported_where_numbers_have_a_decimal_comma(venv, tmp_path):
    if subprocess.run(
        ["localedef", "-i", "de_DE", "-f", "ISO-8859-1", tmp_path / "de_DE"]
    ).returncode:
        missing("the package locales is not installed")
    german = {"LOCPATH": str(tmp_path), "LC_ALL": "de_DE"}
    assert venv.make("7.5, 535.261.03", **german) == ([], ["tensorrt-cu12"])


@pytest.mark.parametrize(
    ("held", "gpus", "extras"),
    [
        (RTX, L4, ["rtx", "onnxruntime-gpu"]),
        (STANDARD, BROKEN, ["tensorrt"]),
        (STANDARD_12, L4, ["tensorrt-cu12"]),
    ],
)
def test_an_installation_keeps_its_edition(venv, held, gpus, extras):
    venv.holds(held)
    assert venv.make(gpus) == ([], extras)


@pytest.mark.parametrize(
    ("held", "gpus", "edition", "extras"),
    [
        (STANDARD, None, "rtx", ["rtx"]),
        (STANDARD, OLD_L4, "RTX ", ["rtx-cu12"]),
        (RTX, L4, "tensorrt", ["tensorrt", "onnxruntime-gpu"]),
        (STANDARD_12, L4, "tensorrt", ["tensorrt", "onnxruntime-gpu"]),
        (STANDARD + BOTH_ORTS, L4, "tensorrt-cu12", ["tensorrt-cu12"]),
        (STANDARD + BOTH_ORTS, OLD_L4, "", ["tensorrt-cu12"]),
    ],
)
def test_a_switch_removes_all_of_the_other_edition(venv, held, gpus, edition, extras):
    venv.holds([*held, "numpy"])
    assert venv.make(gpus, f"EDITION={edition}") == (sorted(held), extras)


def test_onnx_runtime_for_the_gpu_is_written_last_and_then_left_alone(venv):
    venv.holds(STANDARD + BOTH_ORTS)
    assert venv.make(L4) == (BOTH_ORTS, ["tensorrt", "onnxruntime-gpu"])
    assert venv.make(L4) == venv.make(BROKEN) == ([], [])
    assert venv.make(L4, "install-dev") == ([], ["tensorrt,grpc,otel,postgres,s3,dev"])


def test_an_unknown_edition_is_refused(venv):
    with pytest.raises(subprocess.CalledProcessError) as refusal:
        venv.make(L4, "EDITION=standard")
    assert "Use one of: rtx rtx-cu12 tensorrt tensorrt-cu12" in refusal.value.stderr
