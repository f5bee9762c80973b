"""Builds ONNX's own operator tests on both backends, with each test's inputs as the sample.

python -m benchmarks.sweeps.operator_tests FOLDER RESULTS.jsonl [PATTERN]
"""

import fnmatch
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

from benchmarks.sweeps.sweep import Trial, sweep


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
    folder, results, pattern = Path(sys.argv[1]), Path(sys.argv[2]), [*sys.argv[3:], "*"][0]
    if not folder.exists():
        write_cases(folder)
    trials = []
    for path in sorted(folder.glob("*.onnx")):
        sample = path.with_suffix(".npz") if path.with_suffix(".npz").exists() else None
        if fnmatch.fnmatch(path.stem, pattern):
            for backend in ("tensorrt", "onnxruntime"):
                trials.append(Trial(path.stem, backend, path, {"backend": backend}, sample))
    sys.exit(not sweep(trials, results, timeout_s=180))


if __name__ == "__main__":
    main()
