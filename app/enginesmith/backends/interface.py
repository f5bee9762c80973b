"""What every backend offers. Only child processes open one."""

import re
from abc import ABC, abstractmethod
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple, Protocol

from enginesmith.core.profiles import Profile
from enginesmith.core.targets import Gpu, Target
from enginesmith.core.tensors import Array, Arrays, Shape, TensorSpec
from enginesmith.system.settings import CudaBinding, Settings

# GPU memory that CUDA and TensorRT take for themselves: for a process, an execution context and
# a CUDA graph. These plan a first load, and stand in where the driver cannot measure it.
PROCESS_BYTES = 600 * 2**20
CONTEXT_BYTES = 72 * 2**20
GRAPH_BYTES = 2 * 2**20
# With less free on a GPU, libraries fail in words that do not mention memory.
LEAST_FREE_BYTES = 256 * 2**20

_OUT_OF_MEMORY = re.compile(
    "bad_alloc|Failed to allocate|Could not allocate|out of memory|OutOfMemory|ALLOC_FAILED"
    r"|smaller than requested bytes|CUDA error 2\b"
)


@dataclass(frozen=True)
class BackendConfig:
    cache_dir: Path
    # Whether device 0 is a GPU that the runtime was seen to drive.
    gpu: bool = False
    cuda: CudaBinding = "cuda-bindings"
    plugin_dir: Path | None = None
    # The models that share the container's CPU limit, this one included.
    cpu_models: int = 1
    # The most working memory that ONNX Runtime may take on a GPU.
    gpu_run_bytes: int | None = None

    @classmethod
    def of(cls, settings: Settings, gpu: bool) -> "BackendConfig":
        plugin_dir = Path(settings.plugin_dir) if settings.plugin_dir else None
        return cls(settings.cache_path, gpu, settings.cuda, plugin_dir)


class Reporter(Protocol):
    def log(self, line: str) -> None: ...

    def progress(self, phase: str, fraction: float) -> None:
        """Reports progress. `fraction` is the part of `phase` that is done."""


@dataclass(frozen=True)
class Problem:
    """One complaint of a runtime, in its own words, with the node if it named one as such."""

    text: str
    node: str | None = None
    op: str | None = None
    # The node's place in its graph, for nodes with no name.
    node_index: int | None = None


class CompileError(Exception):
    def __init__(self, problems: Sequence[Problem], warnings: Sequence[str] = ()) -> None:
        super().__init__("; ".join(problem.text for problem in problems))
        self.problems = list(problems)
        self.warnings = list(warnings)


class LoadError(Exception):
    """This host cannot load the engine."""


class RunError(Exception):
    """The engine refused these inputs, and can go on with others."""


class OutOfMemory(RunError):
    """The same inputs may run when more memory is free."""


class NoRoom(RunError):
    """A lane's buffers are too small for these shapes."""


class Stopped(RunError):
    """`Engine.stop` ended the run, which tells nothing of the inputs."""


def run_error(cause: BaseException | str) -> RunError:
    """Wraps a run's failure, as OutOfMemory if it is that.

    The runtimes tell a lack of memory from a bad input only in words.
    """
    if isinstance(cause, MemoryError) or _OUT_OF_MEMORY.search(str(cause)):
        return OutOfMemory(str(cause) or "there is not enough memory")
    return RunError(str(cause))


@dataclass(frozen=True)
class Shortage:
    """A GPU refused memory that it would have had, but for what other processes hold."""

    # The library's own words.
    detail: str
    # None if CUDA could not even start.
    free_bytes: int | None
    # A compile goes on without the kernel that needed it.
    skips_kernel: bool = False

    def describe(self, gpu: Gpu) -> str:
        free = f"only {self.free_bytes // 2**20}" if self.free_bytes else "almost none"
        return (
            f"GPU {gpu.index} ({gpu.name}) is short of memory: other processes leave {free} of "
            f"its {gpu.memory_bytes // 2**20} MiB free."
        )


class DeviceError(Exception):
    """CUDA failed. The error may be sticky, so the process must end."""


@dataclass(frozen=True)
class ParsedModel:
    """Inputs and outputs as the runtime sees them, under the graph's names."""

    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    warnings: list[str] = field(default_factory=list)


class Compiler(ABC):
    """Makes engines of ONNX files.

    Every call starts from a fresh parser and network, and raises CompileError on failure.
    """

    target: Target
    has_int8_convolutions = True
    compiles_at_run_time = False

    @abstractmethod
    def parse(self, model: Path) -> ParsedModel: ...

    @abstractmethod
    def compile(
        self,
        model: Path,
        profiles: Sequence[Profile],
        engine: Path,
        *,
        workspace_mb: int | None = None,
        refittable: bool = False,
    ) -> ParsedModel:
        """Writes the engine, as one file, to `engine`."""

    @abstractmethod
    def refit(self, source: Path, model: Path, engine: Path) -> None:
        """Writes to `engine` the engine `source` with the weights of `model`."""


class RunShape(NamedTuple):
    """One exact set of input shapes, in the signature's order, on one profile."""

    profile: int
    shapes: tuple[Shape, ...]


class Occupancy(Enum):
    """How much of a GPU a run takes. It is judged by bytes, as timings depend on other work."""

    # The run would be no quicker with fewer rows, and gains nothing from a second lane.
    TINY = auto()
    PARTIAL = auto()
    # The run fills the GPU and copies little, so a second lane would only cost memory.
    FULL = auto()


class Lane(ABC):
    """Runs warm shapes, one batch at a time, without blocking. Lanes overlap on the device."""

    @property
    @abstractmethod
    def run_shapes(self) -> Container[RunShape]:
        """The shapes that are warm on this lane."""

    @abstractmethod
    def warm(self, run_shape: RunShape, inputs: Arrays, shares_context: bool = False) -> Arrays:
        """Prepares `run_shape` by running `inputs` at it, or raises NoRoom.

        Returns the inputs in pinned memory, as a request's are, until other inputs run.
        With `shares_context`, it uses the context of its profile's other such shapes, whose
        answers must be checked after that."""

    @abstractmethod
    def has_graph(self, run_shape: RunShape) -> bool:
        """Tells whether the warm shape runs as a CUDA graph.

        One that does not shares no context.
        """

    @abstractmethod
    def forget(self, run_shape: RunShape) -> None:
        """Frees what `warm` made, if it did. The lane must be idle."""

    @abstractmethod
    def close(self) -> None:
        """Gives back its GPU memory. The lane must be idle, and cannot be used again."""

    @abstractmethod
    def start(
        self,
        run_shape: RunShape,
        parts: Sequence[Arrays],
        wanted: Container[str] | None = None,
        urgent: bool = False,
    ) -> None:
        """Stacks `parts` along axis 0 and runs them. Rows left over hold old data.

        With `wanted`, only those outputs leave the device. An `urgent` run goes ahead of the others
        in this process.
        """

    @abstractmethod
    def done(self) -> bool: ...

    @abstractmethod
    def outputs(self) -> Arrays:
        """Returns the last run's outputs, which are valid until the next `start`."""

    @abstractmethod
    def copies_on_device(self, requests: int) -> bool:
        """Tells whether `copy` is worth using, if the last run's outputs go to that many
        requests."""

    @abstractmethod
    def copy(self, place: Array, part: Array) -> None:
        """Writes a part of `outputs` to `place`. That may go on until the lane is `done` again."""


class Engine(ABC):
    """Takes and returns the signature's names and types."""

    # Its runs then leave the runner's own thread, as a new shape can take seconds.
    is_on_gpu = False
    # Whether one context may give the CUDA graphs of several shapes.
    shares_contexts = False
    # Whether its runtime is known to give wrong answers at some shapes.
    has_wrong_shapes = False

    @abstractmethod
    def run(self, inputs: Arrays, profile: int) -> Arrays:
        """Runs any shapes within the profile of that index, and waits.

        Only one thread may call it at a time.
        """

    def run_new(self, inputs: Arrays, profile: int) -> Arrays:
        """Runs a shape that has not run before, while `run` may go on in another thread."""
        return self.run(inputs, profile)

    def stop(self) -> None:  # noqa: B027
        """Makes runs raise Stopped until `resume`, if the runtime can. Any thread may call it."""

    def resume(self) -> None:  # noqa: B027
        """Lets runs go on after `stop`."""

    def lane_bytes(self, run_shape: RunShape) -> int | None:
        """Returns the GPU memory that a lane needs for `run_shape`, or None if it cannot run on
        one."""
        return None

    def occupancy(self, run_shape: RunShape) -> Occupancy:
        """Judges a shape that `lane_bytes` has measured."""
        raise NotImplementedError

    def open_lane(self, run_shapes: Sequence[RunShape]) -> Lane:
        """Opens a lane with room for each of `run_shapes`.

        They share buffers, so the largest counts.
        """
        raise NotImplementedError

    def free_plain_runs(self) -> None:  # noqa: B027
        """Frees the contexts and buffers of runs off the lanes. None may be under way."""

    def device_bytes(self) -> int:
        """Returns the GPU memory that it holds, as far as it can count that."""
        return 0

    def save_cache(self) -> None:  # noqa: B027
        """Keeps what was compiled so far for the next load."""

    def close(self) -> None:  # noqa: B027
        """Frees what Python's collector would not. No run may be under way, or follow."""
