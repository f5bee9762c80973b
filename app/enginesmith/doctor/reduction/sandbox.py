"""Compiles and runs graphs in a process of their own, so that an abort or a hang is a result."""

import os
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from enginesmith.backends.interface import BackendConfig, Engine, Problem, RunError
from enginesmith.core.profiles import Profile
from enginesmith.core.targets import Backend
from enginesmith.core.tensors import Arrays
from enginesmith.doctor.proofs.reference import Packed, pack, unpack
from enginesmith.doctor.reduction.search import OutOfTime
from enginesmith.doctor.reduction.suspect import Failure
from enginesmith.options.build import BuildOptions
from enginesmith.system.children import Child, ChildEnded
from enginesmith.system.stalls import Silence

_TICK_SECONDS = 0.2


@dataclass(frozen=True)
class Setup:
    backend: Backend
    config: BackendConfig
    options: BuildOptions
    work_dir: Path


class Compile(msgspec.Struct, tag=True):
    model: Path
    profiles: list[Profile]


class Run(msgspec.Struct, tag=True):
    inputs: Packed
    profile: int


class Progress(msgspec.Struct, tag=True):
    pass


class Done(msgspec.Struct, tag=True):
    failure: Failure | None = None
    outputs: Packed = msgspec.field(default_factory=dict)


class Sandbox(Engine):
    """Runs the graph that it compiled last. Past `seconds`, every call raises OutOfTime."""

    def __init__(self, setup: Setup, seconds: float) -> None:
        self._setup = setup
        self._deadline = time.monotonic() + seconds
        self._child: Child | None = None

    def seconds_left(self) -> float:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise OutOfTime
        return left

    def compile(
        self, model: Path, profiles: list[Profile], silence: float | None = None
    ) -> Failure | None:
        """Compiles the graph. It counts as stalled after `silence` seconds with no progress."""
        return self._ask(Compile(model, profiles), silence).failure

    def run(self, inputs: Arrays, profile: int) -> Arrays:
        done = self._ask(Run(pack(inputs), profile), None)
        if done.failure:
            raise RunError(done.failure.problems[0].text)
        return unpack(done.outputs)

    def close(self) -> None:
        if self._child:
            self._child.close()
            self._child = None

    def _start(self) -> Child:
        module = "enginesmith.doctor.reduction.sandbox_child"
        # This process has no secrets left in its environment, and sees the right GPU.
        return Child(module, self._setup, Progress | Done, os.environ, stderr=subprocess.DEVNULL)

    def _ask(self, request: Compile | Run, silence: float | None) -> Done:
        seconds = self.seconds_left()
        child = self._child = self._child or self._start()
        try:
            child.send(request, seconds)
            done = self._wait(child, silence)
        except TimeoutError:
            raise OutOfTime from None
        except ChildEnded as ended:
            done = Done(Failure("crashed", [Problem(str(ended))]))
        # A CUDA error may be sticky.
        if done.failure and done.failure.kind != "refused":
            self.close()
        return done

    def _wait(self, child: Child, allowed: float | None) -> Done:
        # The clock starts at the first sign of life, as the imports are no part of a compile.
        silence, has_begun = Silence(child.pid), False
        while not (allowed and has_begun and silence.seconds() > allowed):
            self.seconds_left()
            with suppress(TimeoutError):
                if isinstance(message := child.receive(_TICK_SECONDS), Done):
                    return message
                has_begun = True
                silence.end()
        return Done(Failure("stalled"))
