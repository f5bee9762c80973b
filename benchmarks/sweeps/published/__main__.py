"""python -m benchmarks.sweeps.published FOLDER: sweeps the models that `prepare` wrote there."""

import argparse
import json
import math
import os
import signal
import sys
import threading
import time
from pathlib import Path

from benchmarks.sweeps.published import steps
from benchmarks.sweeps.published.models import MODELS
from benchmarks.sweeps.published.table import ROWS, summary
from benchmarks.sweeps.published.trial import MODES

parser = argparse.ArgumentParser(prog=f"python -m {__package__}")
add = parser.add_argument
add("folder", type=Path)
add("--out", type=Path, default="benchmarks/results/published.jsonl", help="is appended to")
add("--steps", nargs="+", choices=ROWS, default=["models"], help="default: models")
add("--only", nargs="+", choices=MODELS, default=list(MODELS), metavar="NAME")
add("--modes", nargs="+", choices=MODES, help="default: default, and on a GPU also fp16")
add("--jobs", type=int, default=1, help="services side by side")
add("--limit", type=float, default=600, help="seconds for one model in one mode")
add("--total", type=float, default=math.inf, help="seconds after which all trials are stopped")
add("--sizes", type=int, default=40, help="how many the step `sizes` tries")
add("--seconds", type=float, default=2, help="of each measurement of the step `padding`")
add("--set", nargs="+", default=[], metavar="SETTING=VALUE", help="such as memory_budget_mb=9000")
options = parser.parse_args()
options.end = time.monotonic() + options.total
options.settings = dict(setting.split("=", 1) for setting in options.set)
needed = ["minilm"] * ("padding" in options.steps)
needed += [name for name in options.only if name in steps.cases.SIDES and "sizes" in options.steps]
needed += options.only * ("models" in options.steps)
needed += [first for name in needed if (first := MODELS[name].follows)]
if absent := {name for name in needed if not (options.folder / name).is_dir()}:
    parser.error(f"{options.folder} lacks {', '.join(sorted(absent))}. Prepare it, or use --only.")

# Each service starts in a folder of its own.
if paths := os.environ.get("PYTHONPATH"):
    os.environ["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))
signal.signal(signal.SIGTERM, signal.default_int_handler)
options.out.parent.mkdir(parents=True, exist_ok=True)
outcomes, writing = [], threading.Lock()


def report(record):
    words = [summary(record), *record.get("warnings", []), record.get("error", "")[:300]]
    with writing, options.out.open("a") as file:
        outcomes.append(record["outcome"])
        print(json.dumps(record), file=file)
        title = "{step:7} {model:19} {mode:7} {seconds:5.0f} s ".format(**record)
        print(title, "; ".join(filter(None, words)).replace("\n", " "), flush=True)


if {"models", "sizes"} & set(options.steps):
    steps.serve(options, report, options.steps)
if "padding" in options.steps:
    steps.padding(options, report)
print(f"{outcomes.count('right')} of {len(outcomes)} right. The details are in {options.out}.")
sys.exit(set(outcomes) != {"right"})
