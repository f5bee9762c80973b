"""Builds each file that export_models.py wrote, for TensorRT.

python -m benchmarks.sweeps.real_models FOLDER RESULTS.jsonl [PATTERN]
"""

import sys
from pathlib import Path

from benchmarks.sweeps.sweep import Trial, sweep

OPTIONS = {
    "free": [{}, {"precision": "fp16"}],
    "batch1": [{}, {"dynamic_batch": "true"}],
    "batch2": [{"dynamic_batch": "true", "precision": "fp16"}],
}
# The reference runs every corner of a profile on the CPU, so only plain builds get the default.
SMALL_PROFILE = {"dims": "batch=1:2:4"}


def main():
    folder, results, pattern = Path(sys.argv[1]), Path(sys.argv[2]), [*sys.argv[3:], "*"][0]
    trials = []
    for path in sorted(folder.glob(f"{pattern}.onnx")):
        form = path.stem.rsplit("-", 1)[1]
        for options in OPTIONS[form]:
            group = " ".join([form, *(f"{name}={value}" for name, value in options.items())])
            stated = {"backend": "tensorrt", **options, **(SMALL_PROFILE if options else {})}
            trials.append(Trial(path.stem, group, path, stated))
    sys.exit(not sweep(trials, results, timeout_s=1800))


if __name__ == "__main__":
    main()
