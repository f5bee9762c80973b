"""python -m benchmarks.sweeps.published.table RESULTS.jsonl...: the results, as Markdown."""

import json
import sys
from pathlib import Path

from benchmarks.sweeps.published.models import MODELS

COLUMNS = {("cpu", "default"): "CPU", ("gpu", "default"): "GPU", ("gpu", "fp16"): "GPU, fp16"}
ROWS = {"models": "", "sizes": ", at random sizes", "padding": ", throughput against `pad`"}


def summary(record):
    words = [record["outcome"]]
    if "ratio" in record:
        own, by_hand = record["per_second"]
        return f"{words[0]}, {record['ratio']:.0%}: {own:,.0f}/s against {by_hand:,.0f}/s"
    if record["outcome"] != "right":
        words += [f"{record['right']} of {record['asked']} right"] if record.get("asked") else []
        return ", ".join(words + record.get("errors", []))
    if MODELS[record["model"]].kind != "random sound":
        words[0] += f" ({record['worst_error']:.1g})"
    if record["host"] == "gpu" and record["backend"] != "tensorrt":
        way = "fallback" if record["fallback"] else "ONNX Runtime"
        words.append(f"{way} on {record['device']}" if record.get("device") else way)
    words += ["padded" if record["padding"] else "batched"] * record["batching"]
    words += ["unverified"] * (not record["verified"])
    return ", ".join([*words, f"{record['build_seconds']:.0f} s"])


def table(records):
    """A later record replaces an earlier one of the same trial."""
    cells = {(r["step"], r["model"], r["host"], r["mode"]): summary(r) for r in records}
    rows = [["Model", "Weights", *COLUMNS.values()]]
    for step, suffix in ROWS.items():
        for name, model in MODELS.items():
            found = [cells.get((step, name, *column)) for column in COLUMNS]
            if any(found):
                rows.append([model.title + suffix, model.weights, *(c or "not run" for c in found)])
    lines = [f"| {' | '.join(row)} |" for row in rows]
    lines.insert(1, "|---" * len(rows[0]) + "|")
    return "\n".join(lines)


if __name__ == "__main__":
    files = [Path(name).read_text().splitlines() for name in sys.argv[1:]]
    print(table(json.loads(line) for lines in files for line in lines))
