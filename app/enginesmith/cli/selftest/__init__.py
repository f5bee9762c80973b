"""`enginesmith selftest`: tiny models through a service of its own, to see what this host runs."""

from __future__ import annotations

import platform
import tempfile
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from enginesmith import __version__
from enginesmith.cli.exits import Exit
from enginesmith.cli.flags import AsJson, command

if TYPE_CHECKING:
    from enginesmith.cli.client import Document

_PACKAGES = ("onnx", "cuda-bindings", "numpy")


@command
def selftest(*, as_json: AsJson = False) -> None:
    """Build, verify and serve tiny models on this host, and print a report for a bug report."""
    from enginesmith.cli.selftest.models import checks
    from enginesmith.cli.selftest.running import own_service, run_check
    from enginesmith.cli.terminal import say, show_json

    results = []
    with (
        tempfile.TemporaryDirectory(prefix="enginesmith-selftest-") as folder,
        own_service(log := Path(folder, "serve.log")) as client,
    ):
        system = client.get("/system")
        host = _describe(system)
        heading = [f"- {name}: {value}" for name, value in host.items()]
        for line in (
            () if as_json else (*heading, "", "| Check | Result | Detail |", "|---|---|---|")
        ):
            say(line)
        for check in checks():
            results.append(result := run_check(client, check, log))
            if not as_json:
                say(f"| {result.check} | {result.outcome} | {result.detail.replace('|', '/')} |")
    if as_json:
        show_json({"host": host, "checks": [vars(result) for result in results]})
    if system["warnings"] or any(result.outcome == "FAILED" for result in results):
        raise typer.Exit(Exit.FAILED)


def _describe(system: Document) -> dict[str, Any]:
    packages = ", ".join(f"{name} {metadata.version(name)}" for name in _PACKAGES)
    gpus = [
        f"{gpu['name']} ({gpu['compute_capability']}, {gpu['memory_bytes'] // 2**20} MiB)"
        for gpu in system["gpus"]
    ]
    host = {
        "enginesmith": __version__,
        "Python": f"{platform.python_version()} on {platform.platform()}; {packages}",
        "Driver": system["driver_version"] or "none",
        "GPUs": ", ".join(gpus) or "none",
    }
    for runtime in system["runtimes"]:
        name = f"{runtime['name']} {runtime['version']}"
        name += "" if runtime["gpu"] is None else f" on GPU {runtime['gpu']}"
        host[name] = "runs" if runtime["can_run"] else f"NOT TESTED. {runtime['reason']}"
    return host
