"""Measures what JPEGs cost, on a model so small that nothing else counts.

python -m benchmarks.jpegs [COMMIT]  # The API process's CPU time, against that commit's
python -m benchmarks.jpegs gpu       # The rate with the GPU's decoder, against the CPU's
"""

import importlib.util
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks.limits import form_request, measure, photo, sound
from benchmarks.servers import ROOT, Enginesmith, running_from
from tests.support.pictures import colour_classifier, send_pictures
from tests.support.service import output

RELEASE_0_2_0 = "d98703c"
# With the number of requests in one round of CPU times.
SIZES = {(500, 375): 200, (1920, 1080): 50}
# Grain makes a file larger, and so decoding a larger part of the cost.
GRAINS = (2, 6)
ROUNDS = 3


def against_commit(folder, commit):
    archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    sides = [
        {"workers": 1, "busy_poll_ms": "0", "environment": running_from(root)}
        for root in (ROOT, folder)
    ]
    compare(folder, sides, cpu_ms, f"ms of CPU, against {commit}'s")


def against_the_cpu(folder):
    # Without it, the service only warns, and both sides would use the CPU.
    if not all(map(importlib.util.find_spec, ("nvidia", "nvidia.nvimgcodec"))):
        sys.exit("The GPU's decoder needs the extra 'jpeg'.")
    sides = [{"gpu_jpeg": True}, {}]
    compare(folder, sides, per_second, "a second, against the CPU's", backend="tensorrt")


def compare(folder, sides, take, words, **options):
    """Prints the medians of rounds in which two services, with those settings, take turns."""

    def start(number, settings):
        service = stack.enter_context(Enginesmith(folder / f"side{number}", **settings))
        service.deploy(colour_classifier("N, 3, 224, 224"), name="m", image="imagenet", **options)
        return service

    with ExitStack() as stack:
        with ThreadPoolExecutor() as pool:
            services = list(pool.map(start, range(len(sides)), sides))
        for (size, count), grain in product(SIZES.items(), GRAINS):
            file = photo(size, grain=grain)
            answers = [output(send_pictures(one, "m", file)) for one in services]
            assert np.allclose(*answers, atol=0.01)
            rounds = np.array([[take(s, file, count) for s in services] for _ in range(ROUNDS)])
            (ours, theirs), ratio = np.median(rounds, 0), np.median(rounds[:, 0] / rounds[:, 1])
            title = f"{size[0]}x{size[1]}, {len(file) // 1000} KB"
            print(f"{title}: {ours:.2f} {words} {theirs:.2f}, or {ratio:.2f} times", flush=True)


def cpu_ms(service, file, count):
    (process,) = service.children("api.main")
    before = sum(process.cpu_times()[:2])
    for _ in range(count):
        send_pictures(service, "m", file).raise_for_status()
    return (sum(process.cpu_times()[:2]) - before) * 1000 / count


def per_second(service, file, _):
    request = form_request({"data": {"model": "m"}, "files": {"x": ("a.jpg", file)}})
    return sound(measure(service, [request], 128, seconds=0.75, warm_up=0.25)).per_second


def main(other=RELEASE_0_2_0):
    with tempfile.TemporaryDirectory() as folder:
        if other == "gpu":
            against_the_cpu(Path(folder))
        else:
            against_commit(Path(folder), other)


if __name__ == "__main__":
    main(*sys.argv[1:])
