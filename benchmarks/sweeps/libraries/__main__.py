"""python -m benchmarks.sweeps.libraries FOLDER: makes the models that it lacks, and sweeps them."""

import argparse
import json
import multiprocessing
import os
import signal
import sys
import tempfile
from contextlib import ExitStack
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

import torch

from benchmarks.sweeps.libraries.table import PASSED, read_records
from benchmarks.sweeps.libraries.trial import CASES, attempt, prepare
from tests.support.service import Service

parser = argparse.ArgumentParser(prog=f"python -m {__package__}")
add = parser.add_argument
add("folder", type=Path, help="for the models, and their libraries' answers")
add("--out", type=Path, default="benchmarks/results/libraries.jsonl", help="is appended to")
add("--only", nargs="+", default=["*"], metavar="NAME", help="such as resnet18 'st-*'")
add("--skip", nargs="+", default=[], metavar="NAME")
add("--again", action="store_true", help="also run those that have passed in --out")
add("--prepare", action="store_true", help="only fill the folder, for a host with no network")
add("--jobs", type=int, default=1, help="models side by side, on the one service")
add("--flags", default="", help="more for each upload, such as --flags=--fp16")
options = parser.parse_args()


def matching(patterns):
    if unknown := [one for one in patterns if not any(fnmatch(name, one) for name in CASES)]:
        parser.error(f"No model is called {unknown[0]}. There are: {' '.join(CASES)}")
    return [name for name in CASES if any(fnmatch(name, one) for one in patterns)]


folder, skipped = options.folder.resolve(), matching(options.skip)
names = [name for name in matching(options.only) if name not in skipped]
if options.prepare:
    for name in names:
        print(prepare(CASES[name], folder, is_for_travel=True)[0], flush=True)
    sys.exit()

# The service starts in a folder of its own.
if paths := os.environ.get("PYTHONPATH"):
    os.environ["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))
options.out.parent.mkdir(parents=True, exist_ok=True)
options.out.touch()
passed = {name for name, one in read_records(options.out).items() if one["outcome"] in PASSED}
# The real models take longest, so they start first.
left = [name for name in names if options.again or name not in passed]
left.sort(key=lambda name: options.jobs > 1 and CASES[name].covers != "real")
torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // max(options.jobs, 2)))

with tempfile.TemporaryDirectory(prefix="enginesmith-sweep-") as scratch:
    os.environ["XDG_CACHE_HOME"] = scratch  # So that every model is exported anew.
    with (
        multiprocessing.get_context("fork").Pool(options.jobs) as pool,
        ExitStack() as running,
    ):
        running.callback((service := Service(Path(scratch), builds_at_once=options.jobs)).stop)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        run = partial(attempt, folder=folder, url=service.url, flags=options.flags.split())
        for record in pool.imap_unordered(run, left):
            with options.out.open("a") as file:
                print(json.dumps(record), file=file)
            told = record.get("cause", "")[:600] or f"error {record['error']} {record['warnings']}"
            print("{model:26} {seconds:4.0f} s  {outcome:7}".format(**record), told, flush=True)

records = read_records(options.out)
count = sum(records[name]["outcome"] in PASSED for name in names)
print(f"{count} of {len(names)} are right, or refused as they must be. See {options.out}.")
sys.exit(count < len(names))
