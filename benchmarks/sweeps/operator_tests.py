"""Builds ONNX's own operator tests on both backends, with each test's inputs as the sample.

python -m benchmarks.sweeps.operator_tests FOLDER RESULTS.jsonl [PATTERN] [--backend NAME]
"""

import argparse
import fnmatch
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

from benchmarks.sweeps.sweep import Trial, sweep

BACKENDS = ("tensorrt", "onnxruntime")


def write_cases(folder):
    """The `_expanded` ones repeat the others, with the operator replaced by its function body."""
    folder.mkdir(parents=True)
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases()
    for case in cases:
        if "_expanded" in case.name:
            continue
        onnx.save(case.model, folder / f"{case.name}.onnx")
        names = [value.name for value in case.model.graph.input]
        inputs = dict(zip(names, case.data_sets[0][0], strict=False))
        if inputs and all(map(fits_npz, inputs.values())):
            np.savez(folder / f"{case.name}.npz", **inputs)


def fits_npz(data):
    return (
        isinstance(data, np.ndarray | np.generic)
        and data.dtype.isbuiltin == 1
        and data.dtype.kind in "biuf"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("pattern", nargs="?", default="*")
    parser.add_argument("--backend", choices=BACKENDS)
    arguments = parser.parse_args()
    if not arguments.folder.exists():
        write_cases(arguments.folder)
    trials = []
    for path in sorted(arguments.folder.glob("*.onnx")):
        sample = path.with_suffix(".npz") if path.with_suffix(".npz").exists() else None
        if fnmatch.fnmatch(path.stem, arguments.pattern):
            for backend in [arguments.backend] if arguments.backend else BACKENDS:
                trials.append(Trial(path.stem, backend, path, {"backend": backend}, sample))
    sys.exit(not sweep(trials, arguments.results, timeout_s=180))


if __name__ == "__main__":
    main()
