"""Collects measurements, saves them, and draws throughput against latency."""

import json
import threading
import traceback
from contextlib import contextmanager
from dataclasses import asdict, is_dataclass
from pathlib import Path


class Report:
    def __init__(self, folder, suite):
        Path(folder).mkdir(parents=True, exist_ok=True)
        self.path = Path(folder, f"{suite}.json")
        self.results = {}
        self._lock = threading.Lock()

    def add(self, work, server, result):
        """Saves the result at once, so that a run that is cut short keeps what it has."""
        plain = asdict(result) if is_dataclass(result) else result
        with self._lock:
            self.results.setdefault(work, {}).setdefault(server, []).append(plain)
            self.path.write_text(json.dumps(self.results, indent=1))
            figures = (f"{key}={value}" for key, value in plain.items())
            print(f"{work} | {server} |", *figures, flush=True)
        return result

    @contextmanager
    def surviving(self, work):
        """Reports a failure of this work, and lets the other rows go on."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.add("Failures", work, {"error": repr(error)[:2000]})


def draw(results_path):
    """Draws a panel for each work that was measured at several loads."""
    curves = {
        work: swept
        for work, servers in json.loads(results_path.read_text()).items()
        if (swept := {name: runs for name, runs in servers.items() if _is_sweep(runs)})
    }
    if not curves:
        return
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.6 * len(curves), 3.8), layout="constrained")
    for axes, (work, servers) in zip(
        figure.subplots(1, len(curves), squeeze=False)[0], curves.items(), strict=True
    ):
        for name, runs in servers.items():
            axes.plot(
                [r["per_second"] for r in runs],
                [r["p99_ms"] for r in runs],
                "o-",
                label=name,
                markersize=4,
            )
        axes.set(title=work, xlabel="requests per second", ylabel="p99 latency, ms", yscale="log")
        axes.set_xlim(left=0)
        axes.locator_params(axis="x", nbins=5)
        axes.grid(alpha=0.3)
        axes.legend(fontsize=8)
    figure.savefig(results_path.with_suffix(".png"), dpi=90)


def _is_sweep(runs):
    return len({run.get("connections") for run in runs}) > 2
