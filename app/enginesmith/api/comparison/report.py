"""Runs two builds on the same requests, on this host, and reports how they differ."""

import asyncio
import statistics
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Literal

import msgspec
from pydantic import BaseModel, Field

from enginesmith.answering.body import InferBody, task_request
from enginesmith.api.comparison import requests
from enginesmith.api.comparison.answers import AnswerTally, OutputDifference
from enginesmith.api.inference.call import Answer, Call
from enginesmith.api.inference.path import answer_to
from enginesmith.api.services import Services
from enginesmith.api.stages import Stages
from enginesmith.backends.ladder import rows_of
from enginesmith.catalog.blob_store import checked_path
from enginesmith.catalog.models import find_version
from enginesmith.catalog.records import BuildRecord, Model
from enginesmith.core.compatibility import Change, interface_changes
from enginesmith.core.errors import InvalidInput, PipelineFailed, ServiceError, Unavailable
from enginesmith.core.signature import Signature
from enginesmith.core.tensors import Arrays
from enginesmith.examples.file import read_examples
from enginesmith.tasks.serving import TaskRequest, server_types

Source = Literal["examples", "sample", "built_in", "generated"]
# A request, after the number of its rows.
_Timed = tuple[int, TaskRequest]

_ANSWER_SECONDS = 20.0
_TIMING_SECONDS = 3.0
_ROUNDS = 21


class Compared(BaseModel):
    version: int
    build: str


class BatchSpeed(BaseModel):
    batch_size: int
    latency_ms: float
    against_latency_ms: float


class SpeedDifference(BaseModel):
    speedup: float = Field(description="The geometric mean over `batches`. Above 1 is faster.")
    batches: list[BatchSpeed] = Field(description="Medians of runs that took turns, just now.")


class Comparison(Compared):
    model: str
    against: Compared
    compatible: bool = Field(description="Whether what `against` takes would still work.")
    changes: list[Change] = Field(description="Of inputs, outputs, labels and profiles.")
    inputs: Source | None = Field(default=None, description="What gave the most rows.")
    rows: int = 0
    sources: dict[Source, int] = Field(default={}, description="Those rows, by their source.")
    outputs: dict[str, OutputDifference] = Field(
        default={}, description="Or fields, as `detections`."
    )
    speed: SpeedDifference | None = None
    reason: str | None = Field(default=None, description="Why they could not both run.")


async def compare(
    services: Services, model: Model, candidate: BuildRecord, against: BuildRecord
) -> Comparison:
    old, new = _Engine(services, against), _Engine(services, candidate)
    task = server_types()[old.signature.family].comparer
    changes = interface_changes(old.signature, new.signature)
    changes += task.changes(old.signature, new.signature)
    changes.sort(key=lambda change: not change.breaking)
    has_profiles = old.signature.profiles and new.signature.profiles
    if has_profiles and not any(change.breaking for change in changes):
        await services.supervisor.refresh(save_traffic=True)
        traffic = await asyncio.to_thread(services.catalog.traffic.read, model.name)
        changes += requests.refused_shapes(old.signature, new.signature, traffic)
    report = Comparison(
        model=model.name,
        version=candidate.version,
        build=candidate.id,
        against=Compared(version=against.version, build=against.id),
        compatible=True,
        changes=changes,
    )
    try:
        await _Comparing(services, model, report, old, new).run()
    except Unavailable as error:
        if error.code != "cannot_run_here":
            raise
        report.reason = error.message
    report.compatible = not any(change.breaking for change in report.changes)
    return report


class _Engine:
    def __init__(self, services: Services, build: BuildRecord) -> None:
        assert build.signature is not None
        self.build = build
        self.signature: Signature = build.signature
        self._services = services
        self._seconds = services.settings.load_timeout_seconds

    async def run(self, request: TaskRequest) -> Answer:
        stages = Stages()
        call = Call(
            model=self.build.model,
            build=self.build.id,
            inputs=request.inputs,
            parameters=request.parameters,
            top_k=request.top_k,
            stages=stages,
            deadline=stages.started + self._seconds,
            is_large=True,
            is_for_tensors=request.is_for_tensors,
            is_traffic=False,
        )
        return await answer_to(self._services, call)

    def refusal(self, error: ServiceError) -> str:
        return f"Version {self.build.version} refuses the inputs. {error.message}"

    def rows(self, batch: Arrays) -> int:
        shapes = [batch[s.name].shape if s.name in batch else () for s in self.signature.inputs]
        return rows_of(self.signature, shapes)


class _NewlyRefused(Exception):
    """The new build refuses a request that the old one answers."""


class _Comparing:
    """Sends both builds the same requests, which each prepares as it would a client's."""

    def __init__(
        self, services: Services, model: Model, report: Comparison, old: _Engine, new: _Engine
    ) -> None:
        self._store, self._model, self._report = services.catalog.blobs.store, model, report
        self._old, self._new = old, new
        self._task = server_types()[old.signature.family].comparer
        self._tally = AnswerTally(old.signature, new.signature, self._task)
        # The last request that both have answered.
        self._answered: TaskRequest | None = None

    async def run(self) -> None:
        report = self._report
        try:
            timed = await self._send_all()
        except _NewlyRefused:
            report.sources = {}
            return
        if not report.sources:
            return
        report.inputs = max(report.sources, key=report.sources.__getitem__)
        report.rows, report.reason = sum(report.sources.values()), None
        report.outputs = self._tally.result()
        with suppress(InvalidInput):  # Generated tensors need not suit a model that takes text.
            report.speed = await _time_both(self._old, self._new, timed)

    async def _send_all(self) -> list[_Timed]:
        """Compares the answers to all that there is to send, and returns the requests to time."""
        old, new, sources = self._old.signature, self._new.signature, self._report.sources
        timed = None
        for owner in (self._new, self._old):
            if await self._send("examples", self._examples(owner)):
                break
        if old.pipeline or new.pipeline:  # Nothing else tells what a pipeline takes.
            self._report.reason = self._report.reason or "Neither version has examples to send."
            return [(1, self._answered)] if self._answered else []
        for owner, other in ((self._new, self._old), (self._old, self._new)):
            batches = await asyncio.to_thread(self._sample, owner, other)
            if await self._send("sample", (_of_tensors(one, old, new) for one in batches)):
                timed = batches[0]
                break
        # A sample is prepared already, and a few examples may miss what has changed.
        if not sources or (old.task, old.images) != (new.task, new.images):
            await self._send("built_in", self._built_in())
        if not sources:
            generated = requests.generated_batches(old, new)
            await self._send("generated", (_of_tensors(one, old, new) for one in generated))
        timed = timed or await asyncio.to_thread(lambda: next(requests.generated_batches(old, new)))
        return _to_time(self._old, self._new, timed)

    async def _send(self, source: Source, asked: Iterator[TaskRequest]) -> bool:
        """Tells whether both builds answered any of the requests."""
        report, deadline = self._report, float("inf")
        while time.monotonic() < deadline and (
            request := await asyncio.to_thread(next, asked, None)
        ):
            try:
                expected = await self._old.run(request)
            except (InvalidInput, PipelineFailed) as error:
                report.reason = self._old.refusal(error)
                continue
            try:
                answer = await self._new.run(request)
            except (InvalidInput, PipelineFailed) as error:
                report.reason = self._new.refusal(error)
                if not any(change.breaking for change in report.changes):
                    message = f"A request that works now fails. {error.message}"
                    report.changes.insert(0, Change(message))
                raise _NewlyRefused from None
            await asyncio.to_thread(self._tally.add, request, expected, answer)
            report.sources[source] = report.sources.get(source, 0) + expected.rows
            self._answered = request
            # Both are loaded now.
            deadline = min(deadline, time.monotonic() + _ANSWER_SECONDS)
        return source in report.sources

    def _examples(self, owner: _Engine) -> Iterator[TaskRequest]:
        if examples := find_version(self._model, owner.build.version).upload.examples:
            for example in read_examples(checked_path(self._store, examples)):
                yield task_request(example.request, deadline=0)

    def _sample(self, owner: _Engine, other: _Engine) -> list[Arrays]:
        if not (sample := find_version(self._model, owner.build.version).upload.sample):
            return []
        path = checked_path(self._store, sample)
        return requests.sample_batches(path, owner.signature, other.signature)

    def _built_in(self) -> Iterator[TaskRequest]:
        for body in self._task.varied_requests(self._old.signature):
            yield task_request(msgspec.convert(body, InferBody), deadline=0)


def _of_tensors(
    batch: Arrays, old: Signature, new: Signature, is_for_tensors: bool = False
) -> TaskRequest:
    """Makes a request of a batch. Each engine's run sets the deadline."""
    fitted = {name for name, image in old.images.items() if new.images.get(name, image) != image}
    inputs = {name: requests.SharedInput(array, name in fitted) for name, array in batch.items()}
    return TaskRequest(inputs=inputs, deadline=0, is_for_tensors=is_for_tensors)


def _to_time(old: _Engine, new: _Engine, batch: Arrays) -> list[_Timed]:
    """Makes requests of the batch, and of the fewest rows that both engines take."""
    batches = [batch]
    span = requests.shared_span(old.signature, new.signature)
    if span and span[0] < old.rows(batch):
        specs = (spec for spec in old.signature.inputs if spec.name in batch)
        batches.insert(0, {spec.name: batch[spec.name][spec.rows(0, span[0])] for spec in specs})
    return [
        (old.rows(one), _of_tensors(one, old.signature, new.signature, is_for_tensors=True))
        for one in batches
    ]


async def _time_both(old: _Engine, new: _Engine, timed: list[_Timed]) -> SpeedDifference:
    speeds = []
    for rows, request in timed:
        rounds: list[tuple[Answer, Answer]] = []
        deadline = time.monotonic() + _TIMING_SECONDS
        while len(rounds) < 3 or (len(rounds) < _ROUNDS and time.monotonic() < deadline):
            rounds.append((await old.run(request), await new.run(request)))
            for answer in rounds[-1]:
                answer.outputs = {}
        theirs, ours = (_usual_ms(answers) for answers in zip(*rounds, strict=True))
        speeds.append(BatchSpeed(batch_size=rows, latency_ms=ours, against_latency_ms=theirs))
    ratios = [speed.against_latency_ms / speed.latency_ms for speed in speeds]
    return SpeedDifference(speedup=round(statistics.geometric_mean(ratios), 3), batches=speeds)


def _usual_ms(answers: Iterable[Answer]) -> float:
    """Returns the median time of the runs that held the fewest rows of real requests."""
    runs = [answer.run for answer in answers]
    fewest = min(run.batch_size for run in runs)
    seconds = statistics.median(run.compute_seconds for run in runs if run.batch_size == fewest)
    return float(f"{seconds * 1000:.4g}")
