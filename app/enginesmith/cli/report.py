"""A build's outcome, for `upload`, `builds` and `check`. It reads the JSON form of a build."""

import textwrap
from collections.abc import Mapping
from typing import Any

import msgspec

from enginesmith.cli.terminal import STYLES, out, say, text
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
    for finding in build["findings"]:
        say("")
        _show_finding(finding)


def describe_tensor(tensor: Mapping[str, Any]) -> str:
    note = ", optional" if tensor.get("optional") else ""
    return f"{tensor['name']}  {tensor['datatype']} {list(tensor['shape'])}{note}"


def _facts(build: Mapping[str, Any]) -> list[tuple[str, str]]:
    rows = [("input", describe_tensor(tensor)) for tensor in build["inputs"]]
    rows += (("output", describe_tensor(tensor)) for tensor in build["outputs"])
    for profile, ranges in build["profiles"].items():
        for name, bounds in ranges.items():
            kind = "values " if bounds.get("values") else ""
            span = f"{list(bounds['min'])} to {list(bounds['max'])}"
            rows.append(("profile", f"{profile}  {name}  {kind}{span}"))
    if rows:
        rows.append(("batched", "yes" if build["batching"] else "no"))
    if verification := build["verification"]:
        verdict = (
            f"{'no' if verification['passed'] is False else 'not yet'}. {verification['reason']}"
        )
        if verification["passed"]:
            verdict = f"yes, with a largest error of {verification['max_abs_error'] or 0:.2g}"
        rows.append(("verified", verdict))
    return rows


def _show_finding(finding: Mapping[str, Any]) -> None:
    kind = "repaired" if finding["repaired"] else finding["severity"]
    say(f"{kind}: {finding['code']}", f"bold {STYLES.get(kind, '')}")
    width = min(out.width, _WIDTH) if out.is_terminal else _WIDTH
    for line in textwrap.wrap(finding["message"], max(width - 2, 20)):
        say(f"  {line}")
    if finding["fix"]:
        say(text("  Fix: ", "bold") + text(finding["fix"]))
    for line in (finding["detail"] or "").splitlines():
        say(f"  > {line}", "dim")
