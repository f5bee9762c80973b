"""Small graphs, written in ONNX's text syntax, and real builds of them."""

import importlib.util
import re
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest

from enginesmith.answering.validation import Validator
from enginesmith.backends import load_engine
from enginesmith.backends.interface import BackendConfig
from enginesmith.builder.job import BuildJob
from enginesmith.builder.steps.run import run_build
from enginesmith.core.errors import InvalidInput
from enginesmith.core.findings import FindingReply
from enginesmith.options.build import BUILD_OPTIONS, FILE_OPTIONS
from enginesmith.options.parsing import parse_options

_OPTION = re.compile(rf"\b({'|'.join(BUILD_OPTIONS | FILE_OPTIONS)})=")
CASES = Path(__file__).parents[1] / "cases"

needs_rtx = pytest.mark.skipif(
    importlib.util.find_spec("tensorrt_rtx") is None,
    reason="only TensorRT-RTX builds with no GPU",
)
BACKENDS = ["onnxruntime", pytest.param("tensorrt", marks=needs_rtx)]


class Recorder:
    def __init__(self):
        self.lines, self.phases = [], []

    def log(self, line):
        self.lines.append(line)

    def progress(self, phase, fraction):
        if phase not in self.phases:
            self.phases.append(phase)


def save_graph(folder, text, opset=18, name="model.onnx", **weights):
    imports = f'"" : {opset}, "acme" : 1'
    model = onnx.parser.parse_model(f"<ir_version: 9, opset_import: [{imports}]> g {text}")
    for key, array in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, key))
    onnx.save(model, folder / name)
    return folder / name


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def save_sample(folder, **arrays):
    np.savez(folder / "sample.npz", **arrays)
    return folder / "sample.npz"


def build(folder, model, backend="onnxruntime", sample=None, source=None, reporter=None, **options):
    work_dir = Path(tempfile.mkdtemp(dir=folder))
    examples, config = options.pop("examples", None), BackendConfig(folder / "cache")
    parsed = parse_options({"backend": backend, **options})
    job = BuildJob(model, parsed, work_dir, config, sample, source, examples=examples)
    result = run_build(job, reporter or Recorder())
    for part in (part for one in result.findings for part in FindingReply.of(one).fix_parts):
        assert not (isinstance(part, str) and _OPTION.search(part)), "Use `offer` or `advise`."
    return result


def built(*arguments, **options):
    result = build(*arguments, **options)
    assert result.error is None
    return result


def finding(result, code):
    found = [one for one in result.findings if one.code == code]
    assert found, result.findings
    return found[0]


def complaint(result, **shapes):
    """What the API says to a request of these shapes. None if it takes it."""
    signature = result.signature
    inputs = {s.name: np.zeros(shapes[s.name.replace(".", "_")], s.dtype) for s in signature.inputs}
    try:
        Validator(signature).part(inputs, None)
    except InvalidInput as error:
        return error.message
    return None


def warnings(result):
    return [one.code for one in result.findings if one.severity == "warning"]


def pasted_profiles(fix):
    return str(fix).partition("profiles=")[2]


def open_engine(result, folder):
    return load_engine("onnxruntime", result.engine, result.signature, BackendConfig(folder))
