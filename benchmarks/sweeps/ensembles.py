"""Imports ensembles, and holds their answers against those of Triton's own ensemble scheduler.

python -m benchmarks.sweeps.ensembles --peers SITE_PACKAGES
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path
from random import Random

import httpx
import numpy as np

from benchmarks.servers import PEERS, Enginesmith, python_triton
from tests.cli.test_commands import run_on
from tests.cli.test_published import write
from tests.support import ensembles
from tests.support.operations import NO_GPU

USUAL = [{"IN": (1, 4)}, {"IN": (8, 4)}, {"IN": (1, 5)}, {"IN": (4,)}, {}]
# The shapes of each request's inputs. Both servers must refuse those that do not fit.
REQUESTS = {
    "unbatched": [{"IN": (4,)}, {"IN": (1, 4)}],
    "lengths": [{"IN": (1, 1)}, {"IN": (3, 7)}],
    "optional": [{"IN": (2, 4)}, {"IN": (2, 4), "BY": (4,)}, {"BY": (4,)}],
}


def repository(count):
    files, random = ensembles.MEMBERS | ensembles.ENSEMBLES, Random(0)
    for number in range(count):
        steps, outputs = ensembles.random_steps(random, random.randint(3, 9))
        files |= ensembles.simple(f"random{number}", steps, outputs)
    return files


def on_python_backend(folder):
    """Wraps each ONNX model, and leaves the rest of its config as it is."""
    for model in folder.glob("*/*/model.onnx"):
        shutil.copy(PEERS / "triton_onnx.py", model.with_name("model.py"))
    for config in {model.parents[1] / "config.pbtxt" for model in folder.glob("*/*/model.onnx")}:
        config.write_bytes(b'backend: "python" ' + config.read_bytes())


def ask(server, model, inputs):
    """Returns each output's datatype and array, or None for a refusal."""
    tensors = [
        {"name": name, "datatype": "FP32", "shape": array.shape, "data": array.ravel().tolist()}
        for name, array in inputs.items()
    ]
    url = f"http://127.0.0.1:{server.port}/v2/models/{model}/infer"
    reply = httpx.post(url, json={"inputs": tensors}, trust_env=False, timeout=60)
    if reply.is_client_error:
        return None
    outputs = reply.raise_for_status().json()["outputs"]
    return {
        one["name"]: (one["datatype"], np.reshape(one["data"], one["shape"])) for one in outputs
    }


def agree(ours, theirs):
    if ours is None or theirs is None:
        return ours is theirs
    return ours.keys() == theirs.keys() and all(
        (kind, array.shape) == (theirs[name][0], theirs[name][1].shape)
        and np.allclose(array, theirs[name][1], rtol=1e-5, atol=1e-6)
        for name, (kind, array) in ours.items()
    )


def compare_answers(ours, triton, names):
    random = np.random.default_rng(0)
    for name in names:
        for shapes in REQUESTS.get(name, USUAL):
            inputs = {
                key: random.normal(size=one).astype(np.float32) for key, one in shapes.items()
            }
            found, right = ask(ours, name, inputs), ask(triton, name, inputs)
            outcome = "both answer" if found else "both refuse"
            yield f"{name} {shapes}", outcome if agree(found, right) else f"DIFFER {found} {right}"


def compare_refusals(triton, models):
    """Loads each ensemble that `import` calls broken."""
    for problem, steps in ensembles.BROKEN.items():
        write(models, ensembles.simple("broken", steps))
        url = f"http://127.0.0.1:{triton.port}/v2/repository/models/broken/load"
        is_loaded = httpx.post(url, trust_env=False, timeout=60).is_success
        yield problem, "DIFFER: Triton loads it" if is_loaded else "neither loads"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweeps.ensembles")
    parser.add_argument("--peers", required=True, help="the site-packages with nvidia-pytriton")
    parser.add_argument("--random", type=int, default=8, help="how many ensembles to make up")
    arguments = parser.parse_args()
    files = repository(arguments.random)
    names = [path.split("/")[0] for path in files if path.endswith("/.keep")]
    with tempfile.TemporaryDirectory(prefix="enginesmith-ensembles-") as scratch:
        folder = Path(scratch)
        on_python_backend(models := write(folder / "triton" / "models", files))
        flags = ["--model-control-mode=explicit", "--load-model=*"]
        with (
            python_triton(arguments.peers, models.parent, flags) as triton,
            Enginesmith(folder / "ours", pipelines=True, environment=NO_GPU) as ours,
        ):
            print(run_on(ours.url, "import", write(folder / "repository", files)).stdout)
            results = [*compare_answers(ours, triton, names), *compare_refusals(triton, models)]
    for case, outcome in results:
        print(f"{case}: {outcome}")
    sys.exit(any(outcome.startswith("DIFFER") for _, outcome in results))


if __name__ == "__main__":
    main()
