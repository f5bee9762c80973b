"""TensorRT and ONNX Runtime behind one interface. Each is imported only when it is opened."""

from pathlib import Path

from enginesmith.backends.interface import BackendConfig, Compiler, Engine, Reporter
from enginesmith.core.signature import Signature
from enginesmith.core.targets import Backend


def open_compiler(backend: Backend, config: BackendConfig, reporter: Reporter) -> Compiler:
    if backend == "tensorrt":
        from enginesmith.backends.tensorrt.compiler import TensorRTCompiler

        return TensorRTCompiler(config, reporter)
    from enginesmith.backends.onnxruntime import OrtCompiler

    return OrtCompiler()


def load_engine(
    backend: Backend, path: Path, signature: Signature, config: BackendConfig
) -> Engine:
    if backend == "tensorrt":
        from enginesmith.backends.tensorrt.engine import TensorRTEngine

        return TensorRTEngine(path, signature, config)
    from enginesmith.backends.onnxruntime import OrtEngine

    return OrtEngine(path, signature, config.gpu, config.cpu_models, config.gpu_run_bytes)
