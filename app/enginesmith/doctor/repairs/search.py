"""Finds the repairs that a failing model needs, one cause at a time."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from enginesmith.backends.interface import CompileError, Problem
from enginesmith.doctor import graph_files
from enginesmith.doctor.repairs import batch
from enginesmith.doctor.repairs.catalog import REPAIRS
from enginesmith.doctor.repairs.editing import nodes_of
from enginesmith.doctor.repairs.steps import Step, describe, fresh_path, rewrite_file
from enginesmith.findings import Finding

MAX_ATTEMPTS = 24

Attempt = Callable[[Path], CompileError | None]
Prove = Callable[[Path, bool], str | None]


@dataclass(frozen=True)
class Repaired:
    model: Path
    findings: list[Finding] = field(default_factory=list)
    steps: list[str] = field(default_factory=list)
    failure: CompileError | None = None


def repair_model(
    model: Path, failure: CompileError | None, attempt: Attempt, prove: Prove, work_dir: Path
) -> Repaired:
    """A rewrite is kept only if it changes what fails, and is proved equal to the original."""
    state = Repaired(model, failure=failure)
    rejected: dict[str, Finding] = {}
    attempts = 0
    row_by_row = False
    while state.failure is not None:
        for step in _candidates(state.model, state.failure):
            if str(step) in rejected or attempts >= MAX_ATTEMPTS:
                continue
            path = fresh_path(work_dir, step.repair.code)
            try:
                places = rewrite_file(state.model, step, path)
            except Exception:  # An upload can break any assumption. Its own failure still stands.
                places = []
            if not places:
                continue
            attempts += 1
            remaining = attempt(path)
            if _causes(remaining) != _causes(state.failure):
                finding = describe(step.repair, places)
                reason = prove(path, row_by_row or step.repair.frees_batch)
                if reason is None:
                    if state.model != model:
                        graph_files.remove(state.model)
                    row_by_row |= step.repair.frees_batch
                    findings = _with(state.findings, finding)
                    state = Repaired(path, findings, [*state.steps, str(step)], remaining)
                    break
                rejected[str(step)] = _unproven(finding, reason)
            graph_files.remove(path)
        else:
            break
    return replace(state, findings=[*state.findings, *dict.fromkeys(rejected.values())])


def free_batch(model: Path, work_dir: Path) -> Repaired:
    """Unproven. A batch that is free already is left alone; one that cannot be is a `failure`."""
    step = Step(batch.FREE)
    path = fresh_path(work_dir, step.repair.code)
    try:
        places = rewrite_file(model, step, path)
    except Exception as error:  # As above.
        message = f"dynamic_batch=true cannot free this model's batch size: {error}"
        finding = Finding("error", "batch_not_freed", message, step.repair.fix)
        return Repaired(model, [finding], failure=CompileError([Problem(message)]))
    return (
        Repaired(path, [describe(step.repair, places)], [str(step)]) if places else Repaired(model)
    )


def _candidates(model: Path, failure: CompileError) -> Iterator[Step]:
    ops = _blamed_ops(model, failure)
    return (Step(repair, ops) for repair in REPAIRS)


def _blamed_ops(model: Path, failure: CompileError) -> tuple[str, ...]:
    """The parser names the operator. The builder only mentions a layer, named after its node."""
    ops = {problem.op for problem in failure.problems if problem.op}
    if not ops:
        try:
            nodes = nodes_of(graph_files.load(model))
        except Exception:  # No repair will be able to read it either.
            return ()
        text = str(failure)
        ops = {node.op_type for node in nodes if node.name and _mentions(text, node.name)}
        ops |= {op for layer, op in _LAYERS.items() if layer in text}
    return tuple(sorted(ops))


_LAYERS = {
    "ITopKLayer": "TopK",
    "IRecurrenceLayer": "Loop",
    "IConditionalOutputLayer": "If",
    "IIfConditionalOutputLayer": "If",
}


def _mentions(text: str, name: str) -> bool:
    return name in text and bool(re.search(rf"(?<![\w/.]){re.escape(name)}(?![\w/])", text))


def _causes(failure: CompileError | None) -> set[tuple[str | None, str]]:
    # Unnamed layers are numbered, and any rewrite renumbers them.
    problems = failure.problems if failure else ()
    return {
        (one.node, re.sub(r"(Layer\* |node_of_|ONNXTRT_\D+)\d+", "", one.text)) for one in problems
    }


def _with(findings: Sequence[Finding], finding: Finding) -> list[Finding]:
    return list(findings) if finding in findings else [*findings, finding]


def _unproven(finding: Finding, reason: str) -> Finding:
    where = f"node '{finding.node}'" if finding.node else f"'{finding.input}'"
    return replace(
        finding,
        severity="warning",
        code="repair_unproven",
        message=f"A rewrite of {where} ({finding.code}) was dropped, because ONNX Runtime "
        f"did not show it equal to the original: {reason}",
        repaired=False,
    )
