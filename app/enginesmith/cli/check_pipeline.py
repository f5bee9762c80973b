"""`enginesmith check` for a pipeline. Its code runs here, and its models on a server."""

import asyncio
import shutil
import sys
from contextlib import chdir, redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from enginesmith.answering.body import InferBody, parsed_reply, task_request
from enginesmith.answering.pipeline_inputs import read_pipeline_inputs
from enginesmith.backends.interface import BackendConfig, Reporter
from enginesmith.builder.job import BuildJob, BuildResult
from enginesmith.builder.worker.pipelines import build_pipeline
from enginesmith.cli.client import CommandClient
from enginesmith.cli.exits import mistake
from enginesmith.client.tensors import as_array
from enginesmith.core.errors import ServiceError, deadline_passed, error_of
from enginesmith.core.findings import Finding, Verification
from enginesmith.core.pipelines import CODE_FILE, EXAMPLES_TOLERANCE
from enginesmith.core.signature import Signature
from enginesmith.examples.judge import Judge
from enginesmith.examples.verdict import judge_examples
from enginesmith.options.build import BuildOptions
from enginesmith.pipeline import ModelError
from enginesmith.pipeline.running import CallModel, as_problem, run_pipeline
from enginesmith.pipeline.source import Source, load_source
from enginesmith.pipeline.values import Value
from enginesmith.system.settings import Settings, load_settings
from enginesmith.tasks.serving import TaskAnswer


def check_pipeline(
    code: Path,
    data: list[Path],
    uses: dict[str, int | None],
    options: BuildOptions,
    examples: Path | None,
    client: CommandClient,
    folder: Path,
    reporter: Reporter,
) -> BuildResult:
    """Builds the pipeline in `folder`, and runs its examples. Only their calls need a server."""
    (own := folder.resolve() / "pipeline").mkdir()
    for name, path in {**{path.name: path for path in data}, CODE_FILE: code}.items():
        shutil.copyfile(path, own / name)
    settings = load_settings(data_dir=str(folder / "data"))
    job = BuildJob(own / CODE_FILE, options, folder, BackendConfig.of(settings, gpu=False))
    versions = {name: _version(client, name, one) for name, one in uses.items()} if examples else {}
    result = build_pipeline(job, versions, settings, reporter)
    if not (examples and result.signature):
        return result
    with chdir(own), redirect_stdout(sys.stderr):
        source, call = load_source(job.model, versions), partial(_call, client, versions)
        reply_to = partial(_reply_to, source, result.signature, call, settings)
        judge = Judge(options.tolerance or EXAMPLES_TOLERANCE)
        verdict = asyncio.run(judge_examples(examples, judge, reply_to, Verification(True)))
    if verdict.passed:
        return replace(result, verification=verdict)
    finding = Finding("error", "example_differs", str(verdict.reason), "Mend one or the other.")
    return replace(result, verification=verdict, error=verdict.reason, findings=[finding])


def _version(client: CommandClient, name: str, stated: int | None) -> int:
    version = client.version(name, stated)["version"] if stated else None
    if not (version := version or client.model(name)["live_version"]):
        raise mistake(f"'{name}' has no live version. Name one in --uses, as {name}:VERSION.")
    return version


async def _reply_to(
    source: Source, signature: Signature, call: CallModel, settings: Settings, body: InferBody
) -> dict[str, Any]:
    inputs = read_pipeline_inputs(task_request(body, deadline=0).inputs, signature)
    limit = asyncio.timeout((body.timeout_ms or settings.request_timeout_ms) / 1000)
    try:
        async with limit:
            outputs = await run_pipeline(source, inputs, call, None) or {}
    except Exception as error:
        if limit.expired():
            raise deadline_passed() from None
        problem = as_problem(error, source)
        raise error_of(problem.status, problem.code, problem.message) from None
    shown = {name: one for name, one in outputs.items() if name in (body.outputs or outputs)}
    return parsed_reply(body, signature, TaskAnswer(outputs=shown))


async def _call(
    client: CommandClient,
    versions: dict[str, int],
    model: str,
    inputs: dict[str, Value],
    options: bytes,
) -> dict[str, Any]:
    parameters = msgspec.json.decode(options)
    outputs = parameters.pop("outputs", None)
    arrays = {name: as_array(name, value) for name, value in inputs.items()}
    try:
        answer, fields = await asyncio.to_thread(
            client.exchange_tensors, model, versions[model], arrays, outputs, parameters
        )
    except ServiceError as error:
        raise ModelError(model, error.status, error.code, error.message) from None
    return answer | fields
