"""python -m benchmarks cpu|gpu|pipelines --peers SITE_PACKAGES; see docs/performance.md."""

import argparse
import importlib
import tempfile
from pathlib import Path

from benchmarks.report import Report, draw

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("suite", choices=["cpu", "gpu", "pipelines"])
parser.add_argument("--peers", required=True, help="the site-packages that holds the other servers")
parser.add_argument("--only", nargs="+", metavar="PART", help="run only these parts")
parser.add_argument("--out", default="benchmarks/results", help="for the figures and the plot")
arguments = parser.parse_args()

report = Report(arguments.out, arguments.suite)
with tempfile.TemporaryDirectory(prefix="enginesmith-benchmark-") as folder:
    importlib.import_module(f"benchmarks.{arguments.suite}").run(
        report,
        Path(folder),
        Path(arguments.peers).absolute(),
        lambda part: not arguments.only or part in arguments.only,
    )
draw(report.path)
