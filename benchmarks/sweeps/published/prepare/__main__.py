"""python -m benchmarks.sweeps.published.prepare FOLDER [--only NAME...]"""

import argparse
import shutil
import sys
import traceback
from collections import ChainMap
from pathlib import Path

import numpy as np

from benchmarks.sweeps.published.models import MODELS
from benchmarks.sweeps.published.prepare import decoders, features, pictures, seeded, speech, text
from benchmarks.sweeps.published.prepare.sources import session

MAKERS = ChainMap(*map(vars, (decoders, features, pictures, seeded, speech, text)))


def prepare(name, folder):
    """The folder appears whole or not at all."""
    draft = folder.with_suffix(".draft")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    requests = MAKERS[name.replace("-", "_")](draft / "model.onnx")
    model = session(draft / "model.onnx")
    for index, request in enumerate(requests):
        model.run(None, request)
        np.savez_compressed(draft / f"request-{index:02}.npz", **request)
    draft.rename(folder)
    size = sum(file.stat().st_size for file in folder.iterdir())
    print(f"{name}: {len(requests)} requests, {size / 1e6:.1f} MB", flush=True)


parser = argparse.ArgumentParser(prog=f"python -m {__package__}")
parser.add_argument("folder", type=Path, help="gets a folder for each model that it lacks")
parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS), metavar="NAME")
arguments = parser.parse_args()

failed = []
for name in arguments.only:
    try:
        if not (arguments.folder / name).exists():
            prepare(name, arguments.folder / name)
    except Exception:
        traceback.print_exc()
        failed.append(name)
sys.exit(f"Not prepared: {', '.join(failed)}" if failed else 0)
