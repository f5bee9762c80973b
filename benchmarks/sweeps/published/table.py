"""python -m benchmarks.sweeps.published.table RESULTS.jsonl...: the results, as Markdown."""

import json
import sys
from pathlib import Path

from benchmarks.sweeps.published.models import MODELS

COLUMNS = {
    ("cpu", "default"): "CPU",
    ("gpu", "default"): "GPU",
    ("gpu", "fp16"): "GPU, `precision=fp16`",
}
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
    words += ["unverified"] * (not record["verified"])
    return ", ".join([*words, f"{record['ready_seconds']:.0f} s"])


def _sharing(records):
    """Says whether requests share a run, on each kind of host if they differ."""
    ways = {
        record["host"].upper(): ("padded" if record["padding"] else "yes") if batching else "no"
        for record in records
        if record["mode"] == "default" and (batching := record.get("batching")) is not None
    }
    if len(set(ways.values())) > 1:
        return ", ".join(f"{way} ({host})" for host, way in sorted(ways.items()))
    return next(iter(ways.values()), "")


def table(records):
    """Returns the table of docs/models.md. Of two records of one trial, the later counts."""
    trials = {
        (record["step"], record["model"], record["host"], record["mode"]): record
        for record in records
        if record["outcome"] != "stopped"
    }
    rows = [["Model", "Weights", "Requests share a run", *COLUMNS.values()]]
    for step, suffix in ROWS.items():
        for name, model in MODELS.items():
            found = [trials.get((step, name, *column)) for column in COLUMNS]
            if any(found):
                cells = (summary(record) if record else "not run" for record in found)
                sharing = _sharing(filter(None, found))
                rows.append([model.title + suffix, model.weights, sharing, *cells])
    lines = [f"| {' | '.join(row)} |" for row in rows]
    lines.insert(1, "|---" * len(rows[0]) + "|")
    return "\n".join(lines)


if __name__ == "__main__":
    files = [Path(name).read_text().splitlines() for name in sys.argv[1:]]
    print(table(json.loads(line) for lines in files for line in lines))
