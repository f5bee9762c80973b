"""A build's outcome, for `upload`, `builds` and `check`. It reads the JSON form of a build."""

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec

from enginesmith.cli.fixes import with_flags
from enginesmith.cli.terminal import STYLES, out, say, show_table, text
from enginesmith.core.targets import Target

_WIDTH = 100


def show_report(title: str, build: Mapping[str, Any]) -> None:
    if any(finding["repaired"] for finding in build["findings"]):
        title += ", after repairs" + ("," if build["runtime"] else "")
    if runtime := build["runtime"]:
        title += f" with {msgspec.convert(runtime, Target)}"
    say(title, f"bold {STYLES.get(build['state'], '')}")
    if rows := _facts(build):
        say("")
    for label, fact in rows:
        say(text(f"  {label:9}", "dim") + text(fact))
    _show_speed(build)
    for finding in build["findings"]:
        say("")
        _show_finding(finding)


def describe_tensor(tensor: Mapping[str, Any]) -> str:
    note = ", optional" if tensor.get("optional") else ""
    return f"{tensor['name']}  {tensor['datatype']} {list(tensor['shape'])}{note}"


def describe_precision(build: Mapping[str, Any]) -> str:
    asked = str(build["options"]["precision"])
    return f"auto: {build['precision']}" if asked == "auto" and build["precision"] else asked


def _show_speed(build: Mapping[str, Any]) -> None:
    """Shows a build's timings, and the precisions that were tried."""
    if timings := (build.get("speed") or {}).get("timings"):
        say("")
        rows = [
            (
                *(one["batch_size"], f"{one['latency_ms']:g}", f"{one['rows_per_second']:,.0f}"),
                *(one["profile"], "x".join(map(str, max(one["shapes"].values(), key=len)))),
            )
            for one in timings
        ]
        show_table(("  BATCH", "MS", "ROWS/S", "PROFILE", "SHAPE"), _indented(rows))
    if candidates := build.get("precisions"):
        say("")
        table = [
            (
                one["precision"],
                one["speedup"] and f"{one['speedup']:.2f}x",
                None if one["max_abs_error"] is None else f"{one['max_abs_error']:.2g}",
                "chosen" if one["chosen"] else one["reason"],
            )
            for one in candidates
        ]
        show_table(("  PRECISION", "SPEED", "ERROR", "OUTCOME"), _indented(table))


def _indented(rows: Iterable[Sequence[object]]) -> list[Sequence[object]]:
    return [(f"  {first}", *others) for first, *others in rows]


def _facts(build: Mapping[str, Any]) -> list[tuple[str, str]]:
    rows = [("input", describe_tensor(tensor)) for tensor in build["inputs"]]
    rows += (("output", describe_tensor(tensor)) for tensor in build["outputs"])
    for profile, ranges in build["profiles"].items():
        for name, bounds in ranges.items():
            kind = "values " if bounds.get("values") else ""
            span = f"{list(bounds['min'])} to {list(bounds['max'])}"
            rows.append(("profile", f"{profile}  {name}  {kind}{span}"))
    if pipeline := build.get("pipeline"):
        rows += (("uses", f"{name}:{version}") for name, version in pipeline["uses"].items())
        rows.append(("streams", "yes" if pipeline["streams"] else "no"))
    elif rows:
        rows.append(("batched", "yes" if build["batching"] else "no"))
    if verification := build["verification"]:
        rows.append(("verified", _verdict(verification, bool(pipeline))))
    if memory := (build.get("speed") or {}).get("memory_bytes"):
        rows.append(("memory", f"{memory / 2**20:,.0f} MiB on the {build['device'].upper()}"))
    return rows


def _verdict(verification: Mapping[str, Any], is_pipeline: bool) -> str:
    if not verification["passed"]:
        is_final = is_pipeline or verification["passed"] is False
        return f"{'no' if is_final else 'not yet'}. {verification['reason']}"
    error, count = verification["max_abs_error"] or 0, verification["examples"]
    if verification["end_to_end"]:
        return f"yes, end to end, on {count} example{'s' * (count > 1)}"
    if is_pipeline:
        return "it answers its examples, which state no replies"
    return f"yes, as a graph only, with a largest error of {error:.2g}"


def _show_finding(finding: Mapping[str, Any]) -> None:
    kind = "repaired" if finding["repaired"] else finding["severity"]
    say(f"{kind}: {finding['code']}", f"bold {STYLES.get(kind, '')}")
    width = min(out.width, _WIDTH) if out.is_terminal else _WIDTH
    for line in textwrap.wrap(finding["message"], max(width - 2, 20)):
        say(f"  {line}")
    if finding["fix"]:
        say(text("  Fix: ", "bold") + text(with_flags(finding["fix_parts"])))
    for line in (finding["detail"] or "").splitlines():
        say(f"  > {line}", "dim")
