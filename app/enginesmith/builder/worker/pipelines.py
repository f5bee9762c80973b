"""Builds a pipeline: a child imports its file, and its files are packed as its engine."""

import time
import zipfile
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from enginesmith.backends.interface import Reporter
from enginesmith.builder.job import BuildJob, BuildResult
from enginesmith.core.findings import Finding, Verification
from enginesmith.core.pipelines import Pipeline, specs_of
from enginesmith.core.signature import Signature
from enginesmith.core.targets import PYTHON
from enginesmith.system.children import Child, ChildEnded
from enginesmith.system.processes import environment_without_secrets
from enginesmith.system.settings import Settings

_TICK_SECONDS = 0.2
_LOG_BYTES = 2**20


def build_pipeline(
    job: BuildJob,
    uses: dict[str, int],
    settings: Settings,
    reporter: Reporter,
    checkpoint: Callable[[], None] = lambda: None,
) -> BuildResult:
    """Builds the job, whose folder holds only the pipeline's files."""
    reporter.progress("check", 0.0)
    # First, as the file may write to its folder when it is imported.
    engine = _pack(job.model.parent, job.work_dir / "pipeline.zip")
    with (job.work_dir / "log").open("w+b") as log:
        module, reply = "enginesmith.pipeline.inspection", tuple[Pipeline | None, Finding | None]
        task = (job.model, uses, settings.pipeline_memory_mb * 2**20)
        environment = environment_without_secrets()
        environment |= {"TMPDIR": str(job.work_dir), "PYTHONUNBUFFERED": "1"}
        with closing(Child(module, task, reply, environment, log, log)) as child:
            pipeline, finding = _wait_for(child, settings.batch_timeout_seconds, checkpoint)
        log.seek(0)
        for line in log.read(_LOG_BYTES).decode(errors="replace").splitlines():
            reporter.log(line)
    if pipeline is None:
        assert finding is not None
        return BuildResult(f"{finding.message} {finding.fix}", [finding], PYTHON)
    reason = "Its examples run when it first loads." if job.examples else "It has no examples."
    reporter.log(reason)
    return BuildResult(
        target=PYTHON,
        signature=Signature(
            specs_of(pipeline.inputs), specs_of(pipeline.outputs), [], pipeline=pipeline
        ),
        verification=Verification(None, reason=reason),
        engine=engine,
        onnx=engine,
        reference=job.examples,
    )


def _pack(folder: Path, path: Path) -> Path:
    with zipfile.ZipFile(path, "w") as archive:
        for file in sorted(folder.iterdir()):
            archive.write(file, file.name)
    return path


def _wait_for(
    child: Child, seconds: float, checkpoint: Callable[[], None]
) -> tuple[Pipeline | None, Finding | None]:
    deadline = time.monotonic() + seconds
    outcome = f"took more than {seconds:g} s (ENGINESMITH_BATCH_TIMEOUT_SECONDS)"
    try:
        while time.monotonic() < deadline:
            checkpoint()
            with suppress(TimeoutError):
                return child.receive(_TICK_SECONDS)  # type: ignore[no-any-return]
    except ChildEnded as ended:
        outcome = str(ended)
    message = f"The process that imports the file {outcome}."
    fix = "Mend the code that runs when the file is imported. The build's log has what it printed."
    return None, Finding("error", "pipeline_import_failed", message, fix)
