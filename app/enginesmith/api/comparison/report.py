"""Runs two builds on the same requests, on this host, and reports how they differ."""

import asyncio
import statistics
import time
from collections.abc import Iterable, Iterator
from typing import Literal

from pydantic import BaseModel, Field

from enginesmith.api.comparison import requests
from enginesmith.api.comparison.answers import OutputDifference, OutputTally
from enginesmith.api.inference.call import Answer, Call, infer
from enginesmith.api.services import Services
from enginesmith.backends.ladder import rows_of
from enginesmith.catalog.blob_store import checked_path
from enginesmith.catalog.models import find_version
from enginesmith.catalog.records import BuildRecord, Model
from enginesmith.core.compatibility import Change, interface_changes
from enginesmith.core.errors import InvalidInput, Unavailable
from enginesmith.core.signature import Signature
from enginesmith.core.tensors import Arrays

Source = Literal["sample", "generated"]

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
    inputs: Source | None = Field(default=None, description="What both ran on.")
    rows: int = 0
    outputs: dict[str, OutputDifference] = Field(default={}, description="Those that both have.")
    speed: SpeedDifference | None = None
    reason: str | None = Field(default=None, description="Why they could not both run.")


async def compare(
    services: Services, model: Model, candidate: BuildRecord, against: BuildRecord
) -> Comparison:
    old, new = _Engine(services, against), _Engine(services, candidate)
    changes = interface_changes(old.signature, new.signature)
    if not any(change.breaking for change in changes):
        await services.link.refresh(save_traffic=True)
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
        await _run_both(report, _sources(services, model, old, new), old, new)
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
        self._link = services.link
        self._seconds = services.settings.load_timeout_seconds

    async def run(self, batch: Arrays) -> Answer:
        async def keep(answer: Answer) -> Answer:
            return answer

        now = time.monotonic()
        call = Call(
            model=self.build.model,
            build=self.build.id,
            inputs={name: requests.SharedInput(array) for name, array in batch.items()},
            started=now,
            deadline=now + self._seconds,
            is_large=True,
            is_for_tensors=True,
            is_traffic=False,
        )
        return await infer(self._link, call, keep)

    def rows(self, batch: Arrays) -> int:
        shapes = [batch[s.name].shape if s.name in batch else () for s in self.signature.inputs]
        return rows_of(self.signature, shapes)


def _sources(
    services: Services, model: Model, old: _Engine, new: _Engine
) -> Iterator[tuple[Source, Iterable[Arrays]]]:
    """The best first. Each step may block."""
    for owner, other in ((new, old), (old, new)):
        if sample := find_version(model, owner.build.version).upload.sample:
            path = checked_path(services.catalog.blobs.store, sample)
            yield "sample", requests.sample_batches(path, owner.signature, other.signature)
    yield "generated", list(requests.generated_batches(old.signature, new.signature))


async def _run_both(
    report: Comparison,
    sources: Iterator[tuple[Source, Iterable[Arrays]]],
    old: _Engine,
    new: _Engine,
) -> None:
    while source := await asyncio.to_thread(next, sources, None):
        tallies, first, deadline = _tallies(old.signature, new.signature), None, float("inf")
        for batch in source[1]:
            if time.monotonic() > deadline:
                break
            try:
                expected = await old.run(batch)
            except InvalidInput as error:
                report.reason = f"Version {old.build.version} refuses the inputs. {error.message}"
                continue
            try:
                answer = await new.run(batch)
            except InvalidInput as error:
                report.reason = f"Version {new.build.version} refuses the inputs. {error.message}"
                if not any(change.breaking for change in report.changes):
                    message = f"A request that works now fails. {error.message}"
                    report.changes.insert(0, Change(message))
                report.rows = 0
                return
            for name, tally in tallies.items():
                await asyncio.to_thread(tally.add, expected.outputs[name], answer.outputs[name])
            report.rows += old.rows(batch)
            if first is None:  # Both are loaded now.
                first, deadline = batch, time.monotonic() + _ANSWER_SECONDS
        if first is not None:
            report.inputs, report.reason = source[0], None
            report.outputs = {name: tally.result() for name, tally in tallies.items()}
            report.speed = await _time_both(old, new, first)
            return


def _tallies(old: Signature, new: Signature) -> dict[str, OutputTally]:
    names = {spec.name for spec in new.outputs}
    return {
        s.name: OutputTally(old.labels.get(s.name, []), new.labels.get(s.name, []), s.batch_axis)
        for s in old.outputs
        if s.name in names
    }


async def _time_both(old: _Engine, new: _Engine, batch: Arrays) -> SpeedDifference:
    batches = [batch]
    span = requests.shared_span(old.signature, new.signature)
    if span and span[0] < old.rows(batch):
        specs = (spec for spec in old.signature.inputs if spec.name in batch)
        batches.insert(0, {spec.name: batch[spec.name][spec.rows(0, span[0])] for spec in specs})
    speeds = []
    for one in batches:
        rounds: list[tuple[Answer, Answer]] = []
        deadline = time.monotonic() + _TIMING_SECONDS
        while len(rounds) < 3 or (len(rounds) < _ROUNDS and time.monotonic() < deadline):
            rounds.append((await old.run(one), await new.run(one)))
            for answer in rounds[-1]:
                answer.outputs = {}
        theirs, ours = (_usual_ms(answers) for answers in zip(*rounds, strict=True))
        speeds.append(
            BatchSpeed(batch_size=old.rows(one), latency_ms=ours, against_latency_ms=theirs)
        )
    ratios = [speed.against_latency_ms / speed.latency_ms for speed in speeds]
    return SpeedDifference(speedup=round(statistics.geometric_mean(ratios), 3), batches=speeds)


def _usual_ms(answers: Iterable[Answer]) -> float:
    """Of the runs that were shared with the fewest rows of real requests."""
    runs = [answer.run for answer in answers]
    fewest = min(run.batch_size for run in runs)
    seconds = statistics.median(run.compute_seconds for run in runs if run.batch_size == fewest)
    return float(f"{seconds * 1000:.4g}")
