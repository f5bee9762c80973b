"""Runs builds in child processes, so that a crash or a hang is counted like any other outcome."""

import functools
import json
import multiprocessing
import os
import signal
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from enginesmith.backends.interface import BackendConfig
from enginesmith.builder.job import BuildJob
from enginesmith.builder.steps import run as steps
from enginesmith.doctor.proofs.reference import Reference
from enginesmith.options.parsing import parse_options

FAULTS = ("crashed", "hung", "exception")


@dataclass(frozen=True)
class Trial:
    name: str
    # The row of the summary that it counts in.
    group: str
    model: Path
    options: dict = field(default_factory=dict)
    sample: Path | None = None


class Log:
    def __init__(self):
        self.lines = []

    def log(self, line):
        self.lines.append(line)

    def progress(self, phase, fraction):
        pass


class LastingReference(Reference):
    """Outlives its build. Starting ONNX Runtime's process takes longer than a tiny build does."""

    is_asking = False

    def _ask(self, *request):
        self.is_asking = True
        try:
            return super()._ask(*request)
        finally:
            self.is_asking = False

    def close(self):
        if self.is_asking:  # It crashed or hung.
            super().close()


def sweep(trials, results, timeout_s):
    """Append a JSON line for each trial that `results` lacks. True if none ended in a fault."""
    lines = results.read_text().splitlines() if results.exists() else []
    records = {(record["group"], record["name"]): record for record in map(json.loads, lines)}
    pending = [trial for trial in trials if (trial.group, trial.name) not in records]
    while pending:
        for trial, outcome in _until_a_crash(pending, timeout_s):
            record = {"group": trial.group, "name": trial.name, **outcome}
            records[trial.group, trial.name] = record
            with results.open("a") as file:
                print(json.dumps(record), file=file)
        pending = [trial for trial in pending if (trial.group, trial.name) not in records]
    return _summarize([records[trial.group, trial.name] for trial in trials])


def _until_a_crash(trials, timeout_s):
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder:
        child = context.Process(target=_build_all, args=(trials, writer, Path(folder)))
        child.start()
        writer.close()
        try:
            for trial in trials:
                if not reader.poll(timeout_s):
                    yield trial, {"outcome": "hung"}
                    return
                try:
                    yield trial, reader.recv()
                except EOFError:
                    child.join()
                    yield trial, {"outcome": "crashed", "error": f"exit code {child.exitcode}"}
                    return
        finally:
            if child.is_alive():
                os.killpg(child.pid, signal.SIGKILL)
            child.join()


def _build_all(trials, writer, folder):
    os.setpgrp()
    if all(trial.model.stat().st_size < 2**24 for trial in trials):
        steps.Reference = functools.cache(LastingReference)
    for trial in trials:
        with tempfile.TemporaryDirectory(dir=folder) as work_dir:
            writer.send(_build(trial, Path(work_dir), BackendConfig(folder)))


def _build(trial, work_dir, config):
    started, log = time.monotonic(), Log()
    job = BuildJob(trial.model, parse_options(trial.options), work_dir, config, trial.sample)
    result = steps.run_build(job, log)
    codes = [finding.code for finding in result.findings]
    outcome = "repaired" if any(finding.repaired for finding in result.findings) else "built"
    if result.error:
        outcome = "exception" if "internal_error" in codes else "refused"
    return {
        "outcome": outcome,
        "codes": codes,
        "error": result.error,
        "findings": [f"{one.message} {one.detail or ''}" for one in result.findings],
        "verified": result.verification and result.verification.passed,
        "max_abs_error": result.verification and result.verification.max_abs_error,
        "seconds": round(time.monotonic() - started, 1),
        "log": log.lines[-3:] if outcome == "exception" else None,
    }


def _summarize(records):
    for group in dict.fromkeys(record["group"] for record in records):
        own = [record for record in records if record["group"] == group]
        causes = Counter(record["codes"][0] for record in own if record["outcome"] == "refused")
        print(f"{group}: {dict(Counter(record['outcome'] for record in own))}")
        if causes:
            print(f"  refused for: {dict(causes.most_common())}")
    faults = [record for record in records if record["outcome"] in FAULTS]
    for record in faults:
        print(f"{record['outcome']}: {record['name']} ({record['group']}): {record.get('error')}")
    return not faults
