"""Finds the repairs that a failing model needs, one cause at a time."""

import itertools
import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from enginesmith.backends.interface import CompileError, Problem
from enginesmith.core.findings import Finding
from enginesmith.doctor.diagnosis.layers import operators_behind
from enginesmith.doctor.graph import graph_files
from enginesmith.doctor.graph.editing import label, nodes_of
from enginesmith.doctor.repairs import batch, functions
from enginesmith.doctor.repairs.catalog import REPAIRS
from enginesmith.doctor.repairs.repair import Place, Repair, RunCases
from enginesmith.doctor.repairs.steps import Rewriter, Step, describe, fresh_path

MAX_ATTEMPTS = 24
# No rewrite changes what an input means.
_FLOAT_SETS_SIZE = re.compile(r"Network input .+ is a shape tensor .+ Type is (Float|Half)")
_LOG = logging.getLogger(__name__)

Attempt = Callable[[Path], CompileError | None]
Prove = Callable[[Path, bool], str | None]


@dataclass(frozen=True)
class Repaired:
    model: Path
    findings: list[Finding] = field(default_factory=list)
    steps: list[str] = field(default_factory=list)
    failure: CompileError | None = None


@dataclass(frozen=True)
class _Stage:
    step: Step
    places: list[Place]
    model: Path
    failure: CompileError | None

    def only_moved_the_failure(self) -> bool:
        if self.failure is None or self.step.repair is not functions.EXPAND:
            return False
        stems = tuple(f"{place.name}/" for place in self.places)
        return all((problem.node or "").startswith(stems) for problem in self.failure.problems)


def repair_model(
    model: Path,
    failure: CompileError | None,
    attempt: Attempt,
    prove: Prove,
    work_dir: Path,
    run_cases: RunCases | None = None,
) -> Repaired:
    """Repairs a graph that fails.

    A rewrite is kept only if it changes what fails. Proofs are slow, so the rewrites are first
    proved together, and one by one only if that fails. A result that the parser still refuses for
    a node of the original is not proved at all, as nothing can be built from it.
    """
    search = partial(_search, model, failure, attempt, work_dir, run_cases)
    found = search(lambda *_: None)
    if not found.steps or _parser_refuses_both(failure, found.failure):
        return found
    frees_batch = any(Step.parse(step).repair.frees_batch for step in found.steps)
    if prove(found.model, frees_batch) is None:
        return found
    graph_files.remove(found.model)
    return search(prove)


def _parser_refuses_both(first: CompileError | None, last: CompileError | None) -> bool:
    before, after = (
        {(one.node, one.op) for one in failure.problems if one.op} if failure else set()
        for failure in (first, last)
    )
    return not before.isdisjoint(after)


def _search(
    model: Path,
    failure: CompileError | None,
    attempt: Attempt,
    work_dir: Path,
    run_cases: RunCases | None,
    prove: Prove,
) -> Repaired:
    stages: list[_Stage] = []
    rejected: dict[Repair, Finding] = {}
    current, remaining, attempts = model, failure, 0
    while remaining is not None and not _FLOAT_SETS_SIZE.search(str(remaining)):
        blamed, rewriter = _blamed_ops(current, remaining), Rewriter(current)
        for repair in (repair for repair in REPAIRS if repair not in rejected):
            step = _step(repair, current, blamed, run_cases, work_dir)
            path = fresh_path(work_dir, step.repair.code)
            places = _rewrite(rewriter, step, path) if attempts < MAX_ATTEMPTS else []
            if not places:
                continue
            attempts += 1
            stage = _Stage(step, places, path, attempt(path))
            if _causes(stage.failure) != _causes(remaining):
                reason = prove(path, any(one.step.repair.frees_batch for one in (*stages, stage)))
                if reason is None:
                    stages.append(stage)
                    current, remaining = path, stage.failure
                    break
                rejected[step.repair] = _unproven(describe(step.repair, places), reason)
            graph_files.remove(path)
        else:
            break
    # A refusal should name the upload's node, and not a part of what was put in its place.
    while stages and stages[-1].only_moved_the_failure():
        graph_files.remove(stages.pop().model)
    for stage in stages[:-1]:
        graph_files.remove(stage.model)

    kept: dict[Repair, list[Place]] = {}
    for stage in stages:
        kept.setdefault(stage.step.repair, []).extend(stage.places)
    findings = [*itertools.starmap(describe, kept.items()), *rejected.values()]
    if stages:
        model, failure = stages[-1].model, stages[-1].failure
    return Repaired(model, findings, [str(stage.step) for stage in stages], failure)


def apply_proved(model: Path, steps: Sequence[str], prove: Prove, work_dir: Path) -> Repaired:
    """Applies steps that no failed compile can guide, and keeps each that is proved."""
    findings, kept = [], []
    for step in map(Step.parse, steps):
        path = fresh_path(work_dir, step.repair.code)
        if not (places := _rewrite(Rewriter(model), step, path)):
            continue
        finding = describe(step.repair, places)
        if reason := prove(path, False):
            findings.append(_unproven(finding, reason))
            graph_files.remove(path)
        else:
            findings.append(finding)
            kept.append(str(step))
            model = path
    return Repaired(model, findings, kept)


def _step(
    repair: Repair, model: Path, blamed: tuple[str, ...], run_cases: RunCases | None, work_dir: Path
) -> Step:
    if repair.observe is None:
        return Step(repair, blamed)
    try:
        return Step(repair, repair.observe(model, run_cases, work_dir) if run_cases else ())
    except Exception:  # An upload can break any assumption. Its own failure still stands.
        _LOG.debug("%s learned nothing from this model", repair.code, exc_info=True)
        return Step(repair)


def _rewrite(rewriter: Rewriter, step: Step, target: Path) -> list[Place]:
    try:
        return rewriter.write(step, target)
    except Exception:  # An upload can break any assumption. Its own failure still stands.
        _LOG.debug("%s does not fit this model", step, exc_info=True)
        graph_files.remove(target)
        return []


def free_batch(model: Path, work_dir: Path) -> Repaired:
    """Frees the batch, with no proof.

    A batch that is free already is left alone; one that cannot be is a `failure`.
    """
    step = Step(batch.FREE)
    path = fresh_path(work_dir, step.repair.code)
    try:
        places = Rewriter(model).write(step, path)
    except Exception as error:  # An upload can break any assumption.
        message = f"dynamic_batch=true cannot free this model's batch size: {error}"
        finding = Finding("error", "batch_not_freed", message, step.repair.fix)
        return Repaired(model, [finding], failure=CompileError([Problem(message)]))
    return (
        Repaired(path, [describe(step.repair, places)], [str(step)]) if places else Repaired(model)
    )


def _blamed_ops(model: Path, failure: CompileError) -> tuple[str, ...]:
    """The parser names the operator. The builder only mentions a layer, named after its node."""
    ops = {problem.op for problem in failure.problems if problem.op}
    if not ops:
        try:
            nodes = nodes_of(graph_files.load(model))
        except Exception:  # No repair will be able to read it either.
            return ()
        text = str(failure)
        ops = {
            node.op_type for node in nodes if _mentions(text, node.name or f"node_of_{label(node)}")
        }
        ops |= operators_behind(text)
    return tuple(sorted(ops))


def _mentions(text: str, name: str) -> bool:
    return name in text and bool(re.search(rf"(?<![\w/.]){re.escape(name)}(?![\w/])", text))


def _causes(failure: CompileError | None) -> set[tuple[str | None, str]]:
    # Unnamed layers are numbered, and any rewrite renumbers them.
    problems = failure.problems if failure else ()
    return {
        (_given_name(one), re.sub(r"(Layer\* |node_of_|ONNXTRT_\D+)\d+", "", one.text))
        for one in problems
    }


def _given_name(problem: Problem) -> str | None:
    """Returns the node's name, unless it is TensorRT's for an unnamed one, which a rewrite kept."""
    return None if (problem.node or "").startswith("node_of_") else problem.node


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
