"""python -m benchmarks.sweeps.libraries.table RESULTS: prints a sweep's results as Markdown."""

import json
import sys
from pathlib import Path

PASSED = ("right", "refused")


def read_records(path):
    """Returns the latest record of each model."""
    return {record["model"]: record for record in map(json.loads, path.read_text().splitlines())}


if __name__ == "__main__":
    print("| Model | Library | Covers | Outcome | Error |\n|---|---|---|---|--:|")
    for record in read_records(Path(sys.argv[1])).values():
        error = f"{record['error']:.3f}" if "error" in record else ""
        print("| {model} | {library} | {covers} | {outcome} |".format(**record), error, "|")
