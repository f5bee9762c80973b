"""ONNX Runtime, on the CPU or on CUDA. Its engine is the graph, which each load optimizes."""

import ctypes
import functools
import logging
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from enginesmith.backends.cuda.shortage import SHORTAGES
from enginesmith.backends.interface import (
    CompileError,
    Compiler,
    DeviceError,
    Engine,
    LoadError,
    OutOfMemory,
    ParsedModel,
    Problem,
    RunError,
    Stopped,
    run_error,
)
from enginesmith.backends.ort_arena import shrink_arena, use_arena
from enginesmith.backends.packing import pack, unpack, weight_files
from enginesmith.core.profiles import Profile
from enginesmith.core.signature import Signature
from enginesmith.core.targets import Target
from enginesmith.core.tensors import DTYPES, FREE, Array, Arrays, TensorSpec
from enginesmith.system.resources import compute_threads

log = logging.getLogger(__name__)

TARGET = Target("onnxruntime", ort.__version__)

_FATAL_ONLY = 4
_CUDA = "CUDAExecutionProvider"
_CUDA_OPTIONS = {
    # By default, cuDNN times every algorithm at each new shape.
    "cudnn_conv_algo_search": "HEURISTIC",
    # By default, the memory pool doubles, on a GPU that other engines share.
    "arena_extend_strategy": "kSameAsRequested",
}
# These last until the process ends: cudaErrorIllegalAddress, Assert, LaunchFailure and so on.
_STICKY = re.compile(r"CUDA failure 7(00|1\d)\b|cudaError(Illegal|Assert|LaunchFailure|Misaligned)")
_BF16 = DTYPES["BF16"]
_ONNX_BFLOAT16 = 16
_ORT_NAMES = {"FP16": "float16", "BF16": "bfloat16", "FP32": "float", "FP64": "double"}
_ORT_NAMES |= {"BYTES": "string"}
_DATATYPE_OF = {f"tensor({_ORT_NAMES.get(name, name.lower())})": name for name in DTYPES}


def session_options(as_written: bool = False, cpu_models: int = 1) -> Any:
    """Returns the options for a session.

    With `as_written`, no node is optimized away, and no memory is kept between runs.
    """
    options = ort.SessionOptions()
    # Every error also comes as an exception.
    options.log_severity_level = _FATAL_ONLY
    # By itself it counts the host's cores, whatever the container may use.
    options.intra_op_num_threads = compute_threads(shared_by=cpu_models)
    # Spinning threads would take the cores that the API processes need.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # On an x86 CPU without VNNI, the faster int8 products overflow 16 bits and give wrong sums.
    options.add_session_config_entry("session.x64quantprecision", "1")
    if as_written:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_cpu_mem_arena = False
    return options


def has_cuda() -> bool:
    """Tells whether the package that is installed is onnxruntime-gpu."""
    return _CUDA in ort.get_available_providers()


def open_session(
    model: Path | bytes, options: Any, on_gpu: bool = False, gpu_bytes: int | None = None
) -> Any:
    # Stored files have no suffix to tell the format by.
    options.add_session_config_entry("session.load_model_format", "ONNX")
    providers: list[Any] = ["CPUExecutionProvider"]
    if on_gpu:
        ort.preload_dlls()
        limit = {"gpu_mem_limit": str(gpu_bytes)} if gpu_bytes else {}
        providers.insert(0, (_CUDA, _CUDA_OPTIONS | limit))
    session = ort.InferenceSession(model, options, providers=providers, enable_fallback=False)
    # It only logs that, and goes on with the CPU.
    if on_gpu and _CUDA not in session.get_providers():
        raise LoadError("its CUDA provider did not start, as when cuDNN or CUDA cannot be loaded")
    return session


class Session:
    """Runs a graph on arrays by name, which it casts to the graph's own types."""

    def __init__(
        self, model: Path, options: Any, on_gpu: bool = False, gpu_bytes: int | None = None
    ) -> None:
        self._on_gpu = on_gpu
        self._native = open_session(model, options, on_gpu, gpu_bytes)
        inputs, outputs = self._native.get_inputs(), self._native.get_outputs()
        self._input_dtypes = {tensor.name: _spec(tensor).dtype for tensor in inputs}
        self._output_names = [tensor.name for tensor in outputs]
        # numpy lacks that type, so its tensors go by a slower way.
        self._has_bf16 = any(tensor.type == "tensor(bfloat16)" for tensor in (*inputs, *outputs))

    def run(self, inputs: Arrays, run_options: Any = None) -> Arrays:
        names, dtypes = self._output_names, self._input_dtypes.items()
        try:
            feeds = {name: inputs[name].astype(dtype, copy=False) for name, dtype in dtypes}
            if self._has_bf16:
                values = {name: _to_ort_value(array) for name, array in feeds.items()}
                returned = self._native.run_with_ort_values(names, values, run_options)
                results = [_from_ort_value(value) for value in returned]
            else:
                results = self._native.run(names, feeds, run_options)
        except Exception as error:  # Its exceptions share no other base.
            if self._on_gpu:
                SHORTAGES.report(str(error))
            if _STICKY.search(str(error)):
                raise DeviceError(str(error)) from None
            if "terminate flag" in str(error):
                raise Stopped(str(error)) from None
            raise run_error(error) from None
        return dict(zip(names, results, strict=True))


class OrtCompiler(Compiler):
    target = TARGET

    def parse(self, model: Path) -> ParsedModel:
        return _describe(model, session_options(as_written=True))

    def compile(
        self,
        model: Path,
        profiles: Sequence[Profile],
        engine: Path,
        *,
        workspace_mb: int | None = None,
        refittable: bool = False,
    ) -> ParsedModel:
        import onnx  # Only builds wait for it.

        parsed = _describe(model, session_options())
        # An optimized graph would suit one device and version, and some do not load again.
        pack(model, weights := weight_files(model), engine)
        if not weights:
            # Equal files are stored once, and a damaged engine is rebuilt from the upload.
            with engine.open("ab") as file:
                file.write(onnx.ModelProto(producer_name="enginesmith").SerializeToString())
        return parsed

    def refit(self, source: Path, model: Path, engine: Path) -> None:
        self.compile(model, (), engine)


class OrtEngine(Engine):
    def __init__(
        self,
        path: Path,
        signature: Signature,
        on_gpu: bool = False,
        cpu_models: int = 1,
        gpu_run_bytes: int | None = None,
    ) -> None:
        self.is_on_gpu, self._graph_bytes = on_gpu, path.stat().st_size
        options = session_options(cpu_models=cpu_models)
        use_arena(options)
        # The weights count against the pool's limit.
        gpu_bytes = gpu_run_bytes and gpu_run_bytes + self._graph_bytes
        self._session = _load(path, options, on_gpu, gpu_bytes)
        self._run_options = ort.RunOptions()
        self._on_cpu = functools.cache(lambda: _load(path, session_options(), on_gpu=False))
        self._output_dtypes = [(spec.name, spec.dtype) for spec in signature.outputs]

    def run(self, inputs: Arrays, profile: int) -> Arrays:
        try:
            outputs = self._session.run(inputs, self._run_options)
        except OutOfMemory:
            if not shrink_arena():  # Blocks that other shapes left may be what fills it.
                raise
            outputs = self._session.run(inputs, self._run_options)
        except RunError as error:
            if "not supported by CUDNN" not in str(error):
                raise
            # Which lengths those are, no build can tell: Piper's are random.
            log.warning("cuDNN has no kernel for a shape, so the CPU runs it: %.200s", error)
            outputs = self._on_cpu().run(inputs)
        return {name: outputs[name].astype(kind, copy=False) for name, kind in self._output_dtypes}

    def stop(self) -> None:
        self._run_options.terminate = True

    def resume(self) -> None:
        self._run_options.terminate = False

    def device_bytes(self) -> int:
        return self._graph_bytes


def _load(path: Path, options: Any, on_gpu: bool, gpu_bytes: int | None = None) -> Session:
    try:
        with tempfile.TemporaryDirectory() as folder:
            return Session(unpack(path, Path(folder)), options, on_gpu, gpu_bytes)
    except Exception as error:  # Its exceptions share no other base.
        if on_gpu:
            SHORTAGES.report(str(error))
        raise LoadError(f"ONNX Runtime cannot load the engine: {error}") from None


def _describe(model: Path, options: Any) -> ParsedModel:
    try:
        session = open_session(model, options)
    except Exception as error:
        raise CompileError([Problem(str(error).replace(str(model), "the model"))]) from None
    return ParsedModel(
        [_spec(tensor) for tensor in session.get_inputs()],
        [_spec(tensor) for tensor in session.get_outputs()],
    )


def _spec(tensor: Any) -> TensorSpec:
    if tensor.type not in _DATATYPE_OF:
        text = f"'{tensor.name}' has type {tensor.type}, which no request can carry"
        raise CompileError([Problem(text)])
    shape = tuple(size if isinstance(size, int) else FREE for size in tensor.shape)
    return TensorSpec(tensor.name, _DATATYPE_OF[tensor.type], shape)


def _to_ort_value(array: Array) -> Any:
    array = np.asarray(array, order="C")
    if array.dtype != _BF16:
        return ort.OrtValue.ortvalue_from_numpy(array)
    bits = array.view(np.uint16)
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, _ONNX_BFLOAT16)


def _from_ort_value(value: Any) -> Array:
    if value.element_type() != _ONNX_BFLOAT16:
        return np.array(value.numpy())
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return np.frombuffer(data, _BF16).reshape(value.shape())
