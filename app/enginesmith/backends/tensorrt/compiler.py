"""From an ONNX file to a TensorRT plan."""

import re
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from enginesmith.backends.cuda import open_cuda
from enginesmith.backends.cuda.shortage import SHORTAGES
from enginesmith.backends.interface import (
    BackendConfig,
    CompileError,
    Compiler,
    ParsedModel,
    Problem,
    Reporter,
)
from enginesmith.backends.tensorrt import edition
from enginesmith.backends.tensorrt.edition import trt
from enginesmith.backends.tensorrt.messages import MESSAGES
from enginesmith.backends.tensorrt.naming import datatype_of, graph_name
from enginesmith.backends.tensorrt.plugins import load_plugins
from enginesmith.backends.tensorrt.spelling import respelled
from enginesmith.core.profiles import Profile
from enginesmith.core.tensors import TensorSpec

# Of the GPU's free memory. The rest is for the weights, and for the engines that serve there.
_WORKSPACE_SHARE = 0.75
_WORKSPACE = trt.MemoryPoolType.WORKSPACE
_FOR_WORKSPACE = re.compile("workspace|mem budget|Could not find any implementation")


class TensorRTCompiler(Compiler):
    has_int8_convolutions = edition.HAS_INT8_CONVOLUTIONS
    compiles_at_run_time = edition.COMPILES_AT_RUN_TIME

    def __init__(self, config: BackendConfig, reporter: Reporter) -> None:
        self._config = config
        self._reporter = reporter
        self._cuda = open_cuda(config.cuda) if config.gpu else None
        self.target = edition.target(self._cuda)
        MESSAGES.pass_to(reporter.log)
        MESSAGES.has_gpu = config.gpu
        load_plugins(config.plugin_dir)

    def parse(self, model: Path) -> ParsedModel:
        return _Network(model).describe()

    def compile(
        self,
        model: Path,
        profiles: Sequence[Profile],
        engine: Path,
        *,
        workspace_mb: int | None = None,
        refittable: bool = False,
    ) -> ParsedModel:
        network = _Network(model)
        network.describe()  # Refuses unservable types before the long part.
        config = edition.create_config(network.builder)
        for profile in profiles:
            network.add_profile(config, profile)
        if refittable:
            config.set_flag(trt.BuilderFlag.REFIT)
        allowed = (workspace_mb or 0) * 2**20 or config.get_memory_pool_limit(_WORKSPACE)
        limit = min(allowed, self._free_for_workspace() or allowed)
        try:
            plan = self._build(network, config, limit, is_what_is_free=limit < allowed)
        except CompileError as error:
            if limit == allowed or not _FOR_WORKSPACE.search(str(error)):
                raise
            # Only so does it show whether an empty GPU would have done.
            self._reporter.log("Compiling again, with a workspace beyond the GPU's free memory")
            MESSAGES.clear()
            plan = self._build(network, config, allowed, is_what_is_free=False)
        engine.write_bytes(plan)
        return network.describe()

    def refit(self, source: Path, model: Path, engine: Path) -> None:
        MESSAGES.clear()
        runtime = trt.Runtime(MESSAGES)
        loaded = runtime.deserialize_cuda_engine(source.read_bytes())
        if loaded is None or not loaded.refittable:
            raise _failure("the engine cannot be loaded as a refittable one")
        refitter = trt.Refitter(loaded, MESSAGES)
        parser = trt.OnnxParserRefitter(refitter, MESSAGES)
        if not parser.refit_from_file(str(model)):
            raise _failure(parser=parser)
        if not refitter.refit_cuda_engine():
            raise _failure(f"weights are missing: {refitter.get_missing_weights()}")
        engine.write_bytes(loaded.serialize())

    def _free_for_workspace(self) -> int | None:
        memory = self._cuda.free_and_total() if self._cuda and edition.TIMES_KERNELS else None
        return int(memory[0] * _WORKSPACE_SHARE) if memory else None

    def _build(self, network: "_Network", config: Any, limit: int, is_what_is_free: bool) -> Any:
        """Returns the plan, built with a workspace of `limit` bytes."""
        config.set_memory_pool_limit(_WORKSPACE, limit)
        MESSAGES.workspace_is_what_is_free = is_what_is_free
        config.progress_monitor = monitor = _Progress(self._reporter)
        cache_name = f"{self.target.file_name}.timings"
        timings = edition.TimingCache(config, self._config.cache_dir / "timing" / cache_name)
        with SHORTAGES.compiling() as compile:
            plan = network.builder.build_serialized_network(network.definition, config)
            del monitor
            if plan is None:
                raise _failure()
        # Or later builds would take the best of the rest for the best of all.
        if not compile.has_skipped_kernels:
            timings.save()
        return plan


class _Network:
    """One parse. The parser owns the weights, so it must live as long as the network."""

    def __init__(self, model: Path) -> None:
        MESSAGES.clear()
        self.builder = trt.Builder(MESSAGES)
        self.definition = edition.create_network(self.builder)
        self._parser = trt.OnnxParser(self.definition, MESSAGES)
        if content := respelled(model):
            is_parsed = self._parser.parse(content, str(model))  # The path finds the weight files.
        else:
            is_parsed = self._parser.parse_from_file(str(model))
        if not is_parsed:
            raise _failure(parser=self._parser)
        outputs = map(self.definition.get_output, range(self.definition.num_outputs))
        inputs = map(self.definition.get_input, range(self.definition.num_inputs))
        self._outputs = {tensor.name: tensor for tensor in outputs}
        self._inputs = {graph_name(tensor.name, self._outputs): tensor for tensor in inputs}

    def describe(self) -> ParsedModel:
        return ParsedModel(
            [_spec(name, tensor, tensor.is_shape_tensor) for name, tensor in self._inputs.items()],
            [_spec(name, tensor, False) for name, tensor in self._outputs.items()],
            list(MESSAGES.warnings),
        )

    def add_profile(self, config: Any, profile: Profile) -> None:
        ranges = self.builder.create_optimization_profile()
        for name, tensor in self._inputs.items():
            bounds = profile.inputs.get(name)
            if bounds is None:
                continue  # TensorRT says so if it needed one.
            setter = ranges.set_shape_input if bounds.values else ranges.set_shape
            try:
                setter(tensor.name, list(bounds.min), list(bounds.opt), list(bounds.max))
            except (RuntimeError, ValueError, TypeError) as error:
                raise _failure(f"profile '{profile.name}', input '{name}': {error}") from None
        if config.add_optimization_profile(ranges) < 0:
            raise _failure(f"profile '{profile.name}' is not valid")


class _Progress(trt.IProgressMonitor):  # type: ignore[misc]
    """Folds TensorRT's nested phases into one fraction that never falls."""

    def __init__(self, reporter: Reporter) -> None:
        trt.IProgressMonitor.__init__(self)
        self._reporter = reporter
        # TensorRT calls from several threads, and an exception here would cancel the build.
        self._lock = threading.Lock()
        self._steps: dict[str, int] = {}
        self._done: dict[str, int] = {}
        self._reported = 0.0
        self._reported_at = time.monotonic()

    def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
        with self._lock:
            self._done[phase], self._steps[phase] = 0, max(steps, 1)

    def phase_finish(self, phase: str) -> None:
        with self._lock:
            self._steps.pop(phase, None)

    def step_complete(self, phase: str, step: int) -> bool:
        with self._lock:
            self._done[phase] = step + 1
            self._report()
        return True

    def _report(self) -> None:
        fraction, width = 0.0, 1.0
        for name, steps in self._steps.items():
            width /= steps
            fraction += width * self._done[name]
        # The smallest step still shows that the compile has not stalled.
        if fraction >= self._reported + 0.01 or time.monotonic() > self._reported_at + 1:
            self._reported, self._reported_at = (
                min(max(fraction, self._reported), 1.0),
                time.monotonic(),
            )
            self._reporter.progress("compile", self._reported)


def _spec(name: str, tensor: Any, is_shape_tensor: bool) -> TensorSpec:
    datatype = datatype_of(tensor.dtype)
    if datatype is None:
        text = f"'{name}' has type {tensor.dtype.name}, which no request or reply can carry"
        raise CompileError([Problem(text)])
    try:
        shape = tuple(tensor.shape)
    except ValueError:  # Its rank is -1.
        raise _failure(f"the shape of '{name}' cannot be computed") from None
    return TensorSpec(name, datatype, shape, is_shape_tensor=is_shape_tensor)


def _failure(fallback: str = "TensorRT gave no reason", parser: Any = None) -> CompileError:
    errors = map(parser.get_error, range(parser.num_errors)) if parser else ()
    problems = [
        Problem(
            "\n".join(line for line in error.desc().splitlines() if not MESSAGES.is_noise(line)),
            error.node_name() or None,
            error.node_operator() or None,
            error.node() if error.node() >= 0 else None,
        )
        for error in errors
    ]
    logged = [Problem(text) for text in dict.fromkeys(MESSAGES.errors)]
    return CompileError(problems or logged or [Problem(fallback)], list(MESSAGES.warnings))
