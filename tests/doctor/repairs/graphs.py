"""Small graphs written as text, and the real runtimes that judge their rewrites."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime as ort
import pytest

from enginesmith.backends.interface import BackendConfig, CompileError, Problem
from enginesmith.core.profiles import Profile, Range
from enginesmith.doctor.repairs import repair_model

LEVELS = ort.GraphOptimizationLevel
FREE_SIZES = {"n": (1, 2, 4), "batch": (1, 2, 4), "s": (4, 6, 8)}


def write(folder, text, opset=18, name="model.onnx", seed=0, **weights):
    """A weight is an array, or a shape to fill at random."""
    header = f'<ir_version: 9, opset_import: ["": {opset}, "com.microsoft": 1, "local": 1]>'
    model = onnx.parser.parse_model(f"{header} graph {text}")
    random = np.random.default_rng(seed)
    for key, weight in weights.items():
        if isinstance(weight, tuple):
            weight = random.normal(0, 0.3, weight).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(weight), key))
    for node in model.graph.node:
        node.name = node.name or f"make_{node.output[0]}"
    onnx.save(model, folder / name)
    return folder / name


def optimized(path, level):
    options = ort.SessionOptions()
    options.graph_optimization_level = level
    options.optimized_model_filepath = str(path.with_name("optimized.onnx"))
    options.log_severity_level = 4
    ort.InferenceSession(path, options)
    return path.with_name("optimized.onnx")


def session(path):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    return ort.InferenceSession(path, options)


def declared_inputs(path):
    graph = onnx.load(path, load_external_data=False).graph
    return {
        value.name: (
            onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type),
            [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim],
        )
        for value in graph.input
    }


def sizes(shape, corner):
    return tuple(FREE_SIZES[size][corner] if size in FREE_SIZES else size for size in shape)


def random_inputs(path, seed=0, corner=1):
    """Narrow integers span their type. Wide ones are small, to serve as indices."""
    random = np.random.default_rng(seed)
    inputs = {}
    for name, (dtype, shape) in declared_inputs(path).items():
        shape = sizes(shape, corner)
        if "mask" in name:
            data = np.arange(shape[-1]) < random.integers(1, shape[-1] + 1, (*shape[:-1], 1))
        elif dtype.kind == "f":
            data = random.normal(size=shape)
        elif dtype.kind == "b":
            data = np.full(shape, seed % 2)
        elif dtype.itemsize < 4:
            data = random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape)
        else:
            data = random.integers(0, 4, shape)
        inputs[name] = np.asarray(data).astype(dtype)
    return inputs


def run(path, inputs):
    types = {name: dtype for name, (dtype, _) in declared_inputs(path).items()}
    return session(path).run(None, {name: inputs[name].astype(types[name]) for name in types})


def run_in_parts(path, inputs, rows):
    """Run a model that takes only `rows` rows on a batch that is a multiple of that."""
    count = len(next(iter(inputs.values())))
    parts = [
        run(path, {name: data[start : start + rows] for name, data in inputs.items()})
        for start in range(0, count, rows)
    ]
    return [np.concatenate(pieces) for pieces in zip(*parts, strict=True)]


def difference(actual, expected, tolerance=1e-4):
    for got, wanted in zip(actual, expected, strict=True):
        if got.shape != wanted.shape:
            return f"shape {got.shape} in place of {wanted.shape}"
        if wanted.dtype == np.uint64:  # It travels as int64.
            got = got.astype(np.uint64)
        if not np.allclose(got, wanted, tolerance, tolerance):
            return f"off by {np.abs(got.astype(float) - wanted).max()}"
    return None


class Silent:
    def log(self, line):
        pass

    def progress(self, phase, fraction):
        pass


def build(path):
    """How TensorRT refuses the file, or None."""
    pytest.importorskip("tensorrt_rtx", reason="only TensorRT-RTX builds without a GPU")
    from enginesmith.backends.tensorrt.compiler import TensorRTCompiler

    ranges = {
        name: Range(*(sizes(shape, corner) for corner in range(3)))
        for name, (_, shape) in declared_inputs(path).items()
    }
    compiler = TensorRTCompiler(BackendConfig(path.parent), Silent())
    try:
        parsed = compiler.compile(path, [Profile("default", ranges)], path.parent / "plan")
    except CompileError as error:
        return error
    wrong = [Problem(text) for text in parsed.warnings if "self-consistent" in text]
    return CompileError(wrong) if wrong else None


def repair(path, rows=1, tolerance=1e-4):
    def prove(candidate, row_by_row):
        for seed in range(3):
            inputs = random_inputs(path, seed, corner=2 if row_by_row else seed)
            expected = run_in_parts(path, inputs, rows) if row_by_row else run(path, inputs)
            if reason := difference(run(candidate, inputs), expected, tolerance):
                return reason
        return None

    failure = build(path)
    assert failure is not None, "TensorRT builds it unaided"
    return repair_model(path, failure, build, prove, path.parent / "work")


def repaired_by(path, **options):
    """The codes of the repairs, after checking all that every repaired model must hold to."""
    before = path.read_bytes()
    result = repair(path, **options)
    assert result.failure is None, (result.failure, result.findings)
    assert path.read_bytes() == before
    assert edge_names(result.model) == edge_names(path)
    assert all(finding.fix and (finding.node or finding.input) for finding in result.findings)
    return [finding.code for finding in result.findings]


def edge_names(path):
    graph = onnx.load(path, load_external_data=False).graph
    return [value.name for value in graph.input], [value.name for value in graph.output]


def inner_names(path):
    graph = onnx.load(path, load_external_data=False).graph
    return [node.name for node in graph.node], [weight.name for weight in graph.initializer]


def ops(path):
    return [node.op_type for node in onnx.load(path, load_external_data=False).graph.node]
