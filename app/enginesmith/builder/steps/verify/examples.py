"""Holds an engine to the upload's examples, from each request to its reply."""

import hashlib
from collections.abc import Callable, Sequence
from copy import copy

from enginesmith.backends.interface import Engine
from enginesmith.builder.job import BuildJob
from enginesmith.builder.steps.context import BuildContext
from enginesmith.core.findings import Finding
from enginesmith.core.fixes import Fix, joined, offer
from enginesmith.doctor.refusal import Refusal
from enginesmith.examples.guard import Guard
from enginesmith.verification.cases import Case
from enginesmith.verification.comparison import Comparer


class ExampleDiffers(Refusal):
    def __init__(self, finding: Finding, passes_within: Callable[[float], bool]) -> None:
        """`passes_within` runs the examples again, at so many times the tolerance."""
        super().__init__(finding)
        self.passes_within = passes_within


def guard_of(job: BuildJob) -> Guard | None:
    if job.examples is None:
        return None
    files = [job.tokenizer] if job.tokenizer else []
    return Guard(job.examples, {hashlib.sha256(one.read_bytes()).hexdigest(): one for one in files})


def verify_examples(
    build: BuildContext, engine: Engine | None, cases: Sequence[Case], comparer: Comparer
) -> None:
    """Runs the examples or, with no engine to run, keeps them with the cases for its first load."""
    if (guard := guard_of(build.job)) is None:
        return
    if engine is None:
        guard.keep_with(build.cases)
        return
    assert build.signature is not None
    assert build.verification is not None
    build.reporter.log("Running the examples")
    signature, of_graph = build.signature, build.verification

    def passes_within(factor: float) -> bool:
        lenient = copy(comparer)
        lenient.tolerance *= factor
        return bool(guard.verify(engine, signature, cases, lenient, of_graph).passed)

    result = build.verification = guard.verify(engine, signature, cases, comparer, of_graph)
    if result.passed is False:
        finding = Finding("error", "example_differs", str(result.reason), _fix(build, bool(cases)))
        raise ExampleDiffers(finding, passes_within)


def _fix(build: BuildContext, is_graph_verified: bool) -> Fix:
    job, suspects = build.job, "that the examples come from this model"
    if job.tokenizer:
        suspects = f"the tokenizer, the options for text, and {suspects}"
    elif build.recipe.images:
        suspects = f"the fit, mean and std in the option image, the labels, and {suspects}"
    if job.refit:
        return joined("New weights give new answers. Send their examples with the refit.")
    return joined(
        "The engine matches the uploaded graph." if is_graph_verified else None,
        f"Check {suspects}.",
        offer("If the difference is small, try {}.", precision="model")
        if job.options.precision != "model"
        else "If the difference is acceptable, raise tolerance.",
    )
