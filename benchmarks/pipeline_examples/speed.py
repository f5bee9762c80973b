"""Times the examples beside RapidOCR and transformers, on a GPU if there is one.

Each result is a line of JSON. Answers are compared with the prepared folder's before any timing.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from statistics import median

from benchmarks.load import measure
from benchmarks.pipeline_examples.folder import Prepared
from benchmarks.pipeline_examples.serving import deploy, raw_request, read_page, transcribe
from benchmarks.servers import Enginesmith

CORES = len(os.sched_getaffinity(0))
OCR_MODELS = ("ocr-detector", "ocr-classifier", "ocr-recognizer")
WHISPER_MODELS = ("whisper-encoder", "whisper-decoder")
PILE_COPIES = 6
SETTINGS = {"pipelines": True, "builds_at_once": 5, "shared_memory_mb": 256}


class Results:
    def __init__(self, path):
        self.path, self.began, self.rows = path, time.monotonic(), []
        path.parent.mkdir(parents=True, exist_ok=True)

    def add(self, part, **figures):
        self.rows.append({"part": part, "at": round(time.monotonic() - self.began), **figures})
        print(line := json.dumps(self.rows[-1]), flush=True)
        with self.path.open("a") as file:
            print(line, file=file)

    def of(self, part, figure):
        return [row[figure] for row in self.rows if row["part"] == part and figure in row]

    @contextmanager
    def surviving(self, part):
        try:
            yield
        except Exception:
            self.add(part, failed=traceback.format_exc()[-1500:])


@contextmanager
def model_times(service, names):
    """Yields a dict, which then gets each model's calls, runs and milliseconds in the block."""

    def read(name):
        versions = service.http.get(f"/v2/models/{name}/stats").json()["model_stats"]
        stats = max(versions, key=lambda version: version["inference_count"])
        times = stats["inference_stats"]
        return {
            "calls": times["success"]["count"],
            "rows": stats["inference_count"],
            "runs": stats["execution_count"],
            "call_ms": times["success"]["ns"] / 1e6,
            "queue_ms": times["queue"]["ns"] / 1e6,
            "compute_ms": times["compute_infer"]["ns"] / 1e6,
        }

    before, spent = {name: read(name) for name in names}, {}
    yield spent
    for name in names:
        spent[name] = {key: round(now - before[name][key], 1) for key, now in read(name).items()}


def time_ocr(service, prepared, options, results):
    """Times whole piles of pages, as a page under load takes longer than a short window lasts."""
    pages = prepared.office_pages()
    pile = list(pages.values()) * (PILE_COPIES if options.on_gpu else 1)
    for _ in range(options.rounds):
        with model_times(service, OCR_MODELS) as spent, ThreadPoolExecutor(2 * CORES) as threads:
            began = time.perf_counter()
            answers = list(threads.map(lambda file: read_page(service, file), pile))
            per_second = round(len(pile) / (time.perf_counter() - began), 2)
        compared = prepared.compare_pages(dict(zip(pages, answers[-len(pages) :], strict=True)))
        results.add("ocr", per_second=per_second, **compared, models=spent)
    began = time.perf_counter()
    for file in pages.values():
        read_page(service, file)
    results.add("ocr", lone_ms=round(1000 * (time.perf_counter() - began) / len(pages)))


def time_whisper(service, prepared, options, results):
    clips = prepared.files("clips") if options.on_gpu else prepared.timed_clips()
    with ThreadPoolExecutor(CORES) as threads:
        answers = threads.map(lambda file: transcribe(service, file), clips.values())
        compared = prepared.compare_clips(dict(zip(clips, answers, strict=True)))
    results.add("whisper answers", **compared)
    for name, file in prepared.timed_clips().items():
        with model_times(service, WHISPER_MODELS) as spent:
            began = time.perf_counter()
            transcribe(service, file)
            ms = 1000 * (time.perf_counter() - began)
        # The rest is the upload, the sound's decoding, its spectrogram, and the choice of tokens.
        rest = ms - sum(model["call_ms"] for model in spent.values())
        results.add("whisper", clip=name, ms=round(ms, 1), rest_ms=round(rest, 1), models=spent)
    requests = [raw_request("whisper", file) for file in prepared.short_clips().values()]
    with model_times(service, WHISPER_MODELS) as spent:
        measured = measure(service, requests, 2 * CORES, options.seconds, processes=2, warm_up=1)
    results.add("whisper", **asdict(measured), models=spent)


@contextmanager
def peer(name, options):
    """Starts a peer, which imports its libraries during the builds."""
    paths = [options.rapidocr_path] if name == "rapidocr" and options.rapidocr_path else []
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([*paths, *sys.path])}
    module = [sys.executable, "-m", "benchmarks.pipeline_examples.peers"]
    command = [*module, name, options.folder, str(options.seconds)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment, process_group=0, **pipes) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def time_peer(name, process, compare, results):
    print(file=process.stdin, flush=True)
    for line in process.stdout:
        if line.startswith("{"):
            row = json.loads(line)
            results.add(name, **compare(row["answers"]) if "answers" in row else row)
    assert process.wait() == 0


def add_ocr_ratio(results):
    ours = median(results.of("ocr", "per_second")[-3:])
    theirs = max(results.of("rapidocr", "pages_per_second"))
    agrees = all(results.of("ocr", "agrees") + results.of("rapidocr", "agrees"))
    checks = {"agrees": agrees, "theirs_ran_on": results.of("rapidocr", "ran_on")}
    results.add("ocr ratio", ours=ours, theirs=theirs, ratio=ours / theirs, **checks)


def add_whisper_ratio(results):
    alone = sum(results.of("transformers", "ms")) / sum(results.of("whisper", "ms"))
    (ours,) = results.of("whisper", "per_second")
    (theirs,) = results.of("transformers", "clips_per_second")
    results.add("whisper ratio", alone=alone, under_load=ours / theirs)


def main(options):
    prepared, results = Prepared(Path(options.folder)), Results(options.out)
    with ExitStack() as stack:
        peers = {name: stack.enter_context(peer(name, options)) for name in options.peers}
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        with Enginesmith(folder, **SETTINGS) as service:
            options.on_gpu = bool(service.http.get("/system").json()["gpus"])

            def build(example):
                with results.surviving(example):
                    replicas = max(CORES * 3 // 4 if example == "ocr" else CORES // 2, 1)
                    built = deploy(service, prepared, example, replicas)
                    results.add(example, built=built, on_gpu=options.on_gpu)

            with ThreadPoolExecutor(2) as threads:
                list(threads.map(build, options.only))
            for example, timer in ("whisper", time_whisper), ("ocr", time_ocr):
                if results.of(example, "built"):
                    with results.surviving(example):
                        timer(service, prepared, options, results)
            options.out.with_suffix(".log").write_text(service.log)
        compare = {"rapidocr": prepared.compare_pages, "transformers": prepared.compare_clips}
        for name, process in peers.items():
            with results.surviving(name):
                time_peer(name, process, compare[name], results)
    for example in options.only:
        with results.surviving(f"{example} ratio"):
            {"ocr": add_ocr_ratio, "whisper": add_whisper_ratio}[example](results)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="What `benchmarks.pipeline_examples.prepare` filled.")
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results/examples.jsonl"))
    parser.add_argument("--only", nargs="*", default=["ocr", "whisper"])
    parser.add_argument("--peers", nargs="*", default=["rapidocr", "transformers"])
    parser.add_argument("--seconds", type=float, default=3, help="Of each measurement.")
    parser.add_argument(
        "--rounds",
        type=int,
        default=5,
        help="Of OCR. The first ones compile kernels, and the last three count.",
    )
    parser.add_argument("--rapidocr-path", help="A folder with onnxruntime-gpu, for it alone.")
    main(parser.parse_args())
