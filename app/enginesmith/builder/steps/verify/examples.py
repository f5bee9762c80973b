"""Holds an engine to the upload's examples, from each request to its reply."""

import hashlib
from collections.abc import Sequence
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

# Times the tolerance.
_NEARLY = 10


class ExampleNearlyMatches(Refusal):
    """An example fails by so little that rounding may be the cause."""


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
    of_graph = build.verification
    result = build.verification = guard.verify(engine, build.signature, cases, comparer, of_graph)
    if result.passed is False:
        lenient = copy(comparer)
        lenient.tolerance *= _NEARLY
        is_near = guard.verify(engine, build.signature, cases, lenient, of_graph).passed
        finding = Finding("error", "example_differs", str(result.reason), _fix(build, bool(cases)))
        raise (ExampleNearlyMatches if is_near else Refusal)(finding)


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
