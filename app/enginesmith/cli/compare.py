"""`enginesmith compare`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from enginesmith.cli.exits import Exit, mistake
from enginesmith.cli.flags import AsJson, ServerFlags, command

_TARGET = "NAME for its newest version, NAME:VERSION, or a build's id or its start."
_SOURCES = {
    "examples": "the examples",
    "sample": "the sample",
    "built_in": "built-in texts or pictures",
    "generated": "generated inputs, with no sample",
}


def _limit(help: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=help, show_default=False, rich_help_panel="Limits", **more)


@dataclass(frozen=True)
class Limits:
    max_error: Annotated[float | None, _limit("Absolute, in any output.", min=0)] = None
    max_relative_error: Annotated[
        float | None, _limit("As a share of an output's largest value.", min=0)
    ] = None
    min_agreement: Annotated[
        float | None, _limit("Of top classes or detections, from 0 to 1.", min=0, max=1)
    ] = None
    min_cosine: Annotated[float | None, _limit("Of any row.", min=-1, max=1)] = None
    max_slowdown: Annotated[float | None, _limit("1.2 allows 20% more time.", min=0)] = None
    allow_incompatible: Annotated[
        bool, _limit("Pass though today's requests would fail.", "--allow-incompatible")
    ] = False

    def breaches(self, report: Mapping[str, Any]) -> Iterator[str]:
        """Yields each limit that the report breaks.

        One that nothing could be held against counts, or CI would pass on no evidence.
        """
        if not (report["compatible"] or self.allow_incompatible):
            yield "It is not compatible."
        for flag, field, limit in (
            ("--max-error", "max_abs_error", self.max_error),
            ("--max-relative-error", "relative_error", self.max_relative_error),
            ("--min-agreement", "top_class_agreement", self.min_agreement),
            ("--min-cosine", "min_cosine", self.min_cosine),
        ):
            if limit is not None:
                yield from _output_breaches(report["outputs"], flag, field, limit)
        if self.max_slowdown is None:
            return
        if report["speed"] is None:
            yield "There are no timings to hold against --max-slowdown."
        elif not (slowdown := 1 / report["speed"]["speedup"]) <= self.max_slowdown:
            yield f"It takes {slowdown:.3g} times as long, past --max-slowdown."


@command
def compare(
    target: Annotated[str, typer.Argument(help=_TARGET, show_default=False)],
    *,
    against: Annotated[
        str, typer.Option(help="A version or a build.", show_default="the live one")
    ] = "",
    as_json: AsJson = False,
    limits: Limits,
    flags: ServerFlags,
) -> None:
    """Compare a version's inputs, answers and speed with the live one's. Exits 1 past a limit."""
    from enginesmith.cli.client import CommandClient
    from enginesmith.cli.terminal import err, say, show_json

    client = CommandClient(flags)
    name, version, build = client.find_target(target)
    baseline: int | str | None = against.strip() or None
    if baseline and not _is_version(against.strip(), client.model(name)):
        model, number, other = client.find_target(against)
        if model != name:
            raise mistake(f"--against names a version of {model}, not of {name}.")
        baseline = other or number
    report = client.compare(name, version, build=build, against=baseline)
    breaches = list(limits.breaches(report))
    if as_json:
        show_json({**report, "breaches": breaches})
    else:
        _show(report)
    for breach in breaches:
        say(breach, "red", err)
    if breaches:
        raise typer.Exit(Exit.FAILED)


def _is_version(text: str, model: Mapping[str, Any]) -> bool:
    """Tells whether the text is a version's number.

    The start of a build's id may be all digits too.
    """
    return text.isdigit() and not any(
        len(text) >= 4 and build["id"].startswith(text) for build in model["builds"]
    )


def _output_breaches(
    outputs: Mapping[str, Any], flag: str, field: str, limit: float
) -> Iterator[str]:
    if all(output[field] is None and not output["reason"] for output in outputs.values()):
        yield f"No output has a {field} to hold against {flag}."
    for name, output in outputs.items():
        value = output[field]
        if output["reason"]:
            yield f"'{name}' cannot be held against {flag}. {output['reason']}"
        elif value is None and field == "relative_error" and output["max_abs_error"]:
            yield f"'{name}' was all zeros and is not now, which is past any {flag}."
        elif value is not None and not (value <= limit if "max" in flag else value >= limit):
            yield f"'{name}' has a {field} of {value:.6g}, past {flag} {limit:g}."


def _show(report: Mapping[str, Any]) -> None:
    from enginesmith.cli.terminal import say, show_table

    ours, theirs = (
        f"{report['model']}:{one['version']} (build {one['build'][:8]})"
        for one in (report, report["against"])
    )
    verdict, style = ("is", "green") if report["compatible"] else ("is not", "red")
    say(f"{ours} {verdict} compatible with {theirs}", f"bold {style}")
    for change in report["changes"]:
        say(f"  {change['message']}", "red" if change["breaking"] else "")
    if report["reason"]:
        say(f"Their answers were not compared. {report['reason']}", "yellow")
    if report["outputs"]:
        counts = (f"{rows} rows of {_SOURCES[name]}" for name, rows in report["sources"].items())
        say("")
        say(f"On {' and '.join(counts)}:")
        forms = {"max_abs_error": ".3g", "relative_error": ".3g", "top_class_agreement": ".1%"}
        forms |= {"cosine": ".6f", "min_cosine": ".6f"}
        rows = [
            (name, *(None if one[f] is None else format(one[f], form) for f, form in forms.items()))
            for name, one in report["outputs"].items()
        ]
        show_table(("OUTPUT", "ERROR", "RELATIVE", "AGREEMENT", "COSINE", "LEAST"), rows)
        for name, one in report["outputs"].items():
            if one["reason"]:
                say(f"{name}: {one['reason']}", "yellow")
    if speed := report["speed"]:
        say("")
        say(f"It runs at {speed['speedup']:.3g} times the speed:")
        fields = ("batch_size", "latency_ms", "against_latency_ms")
        show_table(
            ("BATCH", "MS", "AGAINST"), ([one[f] for f in fields] for one in speed["batches"])
        )
