"""After a failed build, in a child of its own: finds the node at fault, and a reproducer."""

import tempfile
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from enginesmith.backends import ladder
from enginesmith.backends.interface import Reporter, RunError
from enginesmith.builder.job import BuildJob, BuildResult, Fault
from enginesmith.core.findings import Finding
from enginesmith.core.tensors import Arrays
from enginesmith.doctor.diagnosis.blame import with_culprit
from enginesmith.doctor.graph import graph_files
from enginesmith.doctor.graph.editing import label
from enginesmith.doctor.graph.outline import Outline
from enginesmith.doctor.precision import PrecisionError, to_fp16, to_int8
from enginesmith.doctor.proofs.reference import Reference
from enginesmith.doctor.reduction.cuts import Cut, Cutter
from enginesmith.doctor.reduction.judges import CutJudge, Evidence, by_compiling, by_running
from enginesmith.doctor.reduction.parts import Parts
from enginesmith.doctor.reduction.reducer import Reduction, reduce_graph
from enginesmith.doctor.reduction.reproducer import write_reproducer
from enginesmith.doctor.reduction.sandbox import Sandbox, Setup
from enginesmith.doctor.reduction.search import OutOfTime
from enginesmith.doctor.reduction.suspect import Answers
from enginesmith.verification.cases import Case, case_for, read_cases, with_rows
from enginesmith.verification.comparison import Comparer

# Every compile that stalls costs this long, so it is less than a build is allowed.
_SANDBOX_STALL_SECONDS = 15.0


def find_fault(job: BuildJob, failed: BuildResult, reporter: Reporter) -> BuildResult:
    assert failed.fault is not None
    reporter.progress("reduce", 0.0)
    reporter.log(f"Cutting the graph down to the fault, for up to {job.reduce_seconds:g} s")
    folder = Path(tempfile.mkdtemp(prefix="reduce-", dir=job.work_dir))
    setup = Setup(failed.fault.suspect.backend, job.config, job.options, folder)
    with closing(Reference()) as reference, closing(Sandbox(setup, job.reduce_seconds)) as sandbox:
        search = _Search(job, failed.fault, reporter, folder, reference, sandbox)
        try:
            reduction = search.run()
        except OutOfTime:
            reporter.log("The time ran out before the failure was seen again.")
            return failed
    if reduction is None:
        reporter.log("The failure did not recur, so no node is blamed.")
        return failed
    old = failed.fault.finding
    new = search.name_culprit(reduction)
    error = failed.error and failed.error.replace(old.message, new.message, 1)
    error = error and error.replace(str(old.fix), str(new.fix or ""), 1)
    findings = [
        # After a fallback, it has become a warning.
        replace(new, severity=one.severity) if replace(one, severity="error") == old else one
        for one in failed.findings
    ]
    return replace(failed, error=error, findings=findings, reproducer=search.reproducer)


class _Search:
    def __init__(
        self,
        job: BuildJob,
        fault: Fault,
        reporter: Reporter,
        folder: Path,
        reference: Reference,
        sandbox: Sandbox,
    ) -> None:
        self._job = job
        self._fault = fault
        self._suspect = fault.suspect
        self._reporter = reporter
        self._folder = folder
        self._reference = reference
        self._sandbox = sandbox
        self._upload = Outline(job.model)
        reference.model_bytes = self._upload.bytes
        self.reproducer = folder / "reproducer.zip"

    def run(self) -> Reduction | None:
        suspect, options = self._suspect, self._job.options
        if (answers := suspect.answers) is None:
            seconds = min(self._job.stall_seconds, _SANDBOX_STALL_SECONDS)
            judge = by_compiling(self._sandbox, suspect.failure, seconds)
            return self._reduce(suspect.model, None, judge, "")
        cases, comparer = read_cases(answers.cases, answers.signature)
        if (inputs := self._failing_inputs(answers, cases, comparer)) is None:
            return None
        given = (self._sandbox, suspect.failure, self._reference, comparer.tolerance)
        flags = f" --tolerance {comparer.tolerance:g}"
        found = self._reduce(suspect.model, inputs, by_running(*given), flags)
        if found is None and answers.unlowered:
            self._reporter.log("The engine follows its graph, so the conversion is the cause")
            flags += f" --precision {options.precision}"
            found = self._reduce(answers.unlowered, inputs, by_running(*given, self._lower), flags)
        return found

    def name_culprit(self, reduction: Reduction) -> Finding:
        def names(nodes: list[ir.Node]) -> list[str]:
            return [label(node) for node in nodes]

        return with_culprit(
            self._fault.finding,
            self._suspect.failure.problems,
            names(reduction.suspects),
            names(reduction.nodes),
            self._upload,
            self._fault.target,
        )

    def _reduce(
        self, model: Path, inputs: Arrays | None, judge: CutJudge, flags: str
    ) -> Reduction | None:
        parts, options = Parts(model), self._job.options
        given = (self._reference, self._folder, self._sandbox.seconds_left)
        cutter = Cutter(parts, self._suspect.profiles, inputs, *given)
        flags = f"--backend {self._suspect.backend}{flags}" + " --refit" * options.refit
        flags += f" --workspace-mb {options.workspace_mb}" if options.workspace_mb else ""

        def keep(cut: Cut, evidence: Evidence) -> None:
            write_reproducer(self.reproducer, cut, evidence, str(self._fault.target), flags)

        hint = self._fault.finding.node
        return reduce_graph(parts, cutter, judge, keep, self._reporter.log, hint, inputs is None)

    def _failing_inputs(
        self, answers: Answers, cases: list[Case], comparer: Comparer
    ) -> Arrays | None:
        if self._sandbox.compile(self._suspect.model, self._suspect.profiles):
            return None
        for case, profile in _runs(answers, cases):
            try:
                if comparer.first_flaw([case.against(self._sandbox.run(case.inputs, profile))]):
                    return case.inputs
            except RunError:
                return case.inputs
        return None

    def _lower(self, cut: Cut) -> Path | None:
        graph_files.remove(kept := self._folder / "lowered.onnx")
        with tempfile.TemporaryDirectory(dir=self._folder) as name, suppress(PrecisionError):
            given = (cut.model, [cut.inputs], Path(name))
            if self._job.options.precision == "int8":
                lowered = to_int8(*given, half=self._suspect.backend == "tensorrt")
            else:
                lowered = to_fp16(*given)
            return graph_files.save(graph_files.load(lowered.model), kept)
        return None


def _runs(answers: Answers, cases: list[Case]) -> Iterator[tuple[Case, int]]:
    """Yields the runs of verification: the cases from the smallest up, and then the warm shapes."""
    signature = answers.signature
    for case in sorted(cases, key=lambda case: case.nbytes):
        yield from ((case, profile) for profile in case.profiles)
    for run_shape in ladder.wanted_shapes(signature) if signature.batchable else ():
        if found := case_for(signature, cases, run_shape):
            rows = ladder.rows_of(signature, run_shape.shapes)
            yield with_rows(signature, found, rows), run_shape.profile
