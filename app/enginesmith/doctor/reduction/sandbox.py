"""Compiles and runs graphs in a process of their own, so that an abort or a hang is a result."""

import os
import select
import socket
import subprocess
import time
from dataclasses import dataclass, field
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
from enginesmith.system.frames import FrameReader, frame
from enginesmith.system.processes import describe_exit, spawn
from enginesmith.system.stalls import Silence

_TICK_SECONDS = 0.2


@dataclass(frozen=True)
class Setup:
    backend: Backend
    config: BackendConfig
    options: BuildOptions
    work_dir: Path


@dataclass(frozen=True)
class TrialTask:
    setup: Setup
    connection_fd: int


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


@dataclass
class _Child:
    process: "subprocess.Popen[bytes]"
    connection: socket.socket
    reader: FrameReader = field(default_factory=lambda: FrameReader(Progress | Done))


class Sandbox(Engine):
    """It runs the graph that it compiled last. Past `seconds`, every call raises OutOfTime."""

    def __init__(self, setup: Setup, seconds: float) -> None:
        self._setup = setup
        self._deadline = time.monotonic() + seconds
        self._child: _Child | None = None

    def seconds_left(self) -> float:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise OutOfTime
        return left

    def compile(
        self, model: Path, profiles: list[Profile], silence: float | None = None
    ) -> Failure | None:
        """It has stalled after `silence` seconds with no progress."""
        return self._ask(Compile(model, profiles), silence).failure

    def run(self, inputs: Arrays, profile: int) -> Arrays:
        done = self._ask(Run(pack(inputs), profile), None)
        if done.failure:
            raise RunError(done.failure.problems[0].text)
        return unpack(done.outputs)

    def close(self) -> None:
        if child := self._child:
            self._child = None
            child.process.kill()
            child.process.wait()
            child.connection.close()

    def _start(self) -> _Child:
        ours, theirs = socket.socketpair()
        with theirs:
            # This process has no secrets left in its environment, and sees the right GPU.
            process = spawn(
                "enginesmith.doctor.reduction.sandbox_child",
                TrialTask(self._setup, theirs.fileno()),
                environment=os.environ,
                pass_fds=[theirs.fileno()],
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
        return _Child(process, ours)

    def _ask(self, request: Compile | Run, silence: float | None) -> Done:
        self.seconds_left()
        child = self._child = self._child or self._start()
        try:
            child.connection.sendall(frame(request))
            done = self._wait(child, silence)
        except (EOFError, ConnectionError):
            done = Done(Failure("crashed", [Problem(describe_exit(child.process.wait()))]))
        # A CUDA error may be sticky.
        if done.failure and done.failure.kind != "refused":
            self.close()
        return done

    def _wait(self, child: _Child, allowed: float | None) -> Done:
        # The clock starts at the first sign of life, as the imports are no part of a compile.
        silence, has_begun = Silence(child.process.pid), False
        while not (allowed and has_begun and silence.seconds() > allowed):
            self.seconds_left()
            if select.select([child.connection], [], [], _TICK_SECONDS)[0]:
                if not (data := child.connection.recv(2**20)):
                    raise EOFError
                has_begun = True
                silence.end()
                for message in child.reader.feed(data):
                    if isinstance(message, Done):
                        return message
        return Done(Failure("stalled"))
