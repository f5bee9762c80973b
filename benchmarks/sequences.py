"""Silero VAD with its state on the server: 100 streams at once, against each one alone.

python -m benchmarks.sequences .models/silero-vad    # which `make sweep-models` prepares
"""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.servers import Enginesmith
from tests.support.reference import Reference
from tests.support.service import output

STREAMS, STEPS = 100, 30
RATE = np.array(16_000)


def sounds(folder):
    """Each stream has its own order of recorded windows, speech and silence."""
    windows = np.concatenate([np.load(path)["input"] for path in sorted(folder.glob("*.npz"))])
    return windows[np.random.default_rng(0).integers(len(windows), size=(STREAMS, STEPS, 1))]


def by_hand(reference, sound):
    state, speech = np.zeros((2, 1, 128), np.float32), []
    for window in sound:
        answer = reference({"input": window, "state": state, "sr": RATE})
        state = answer["stateN"]
        speech.append(answer["output"].item())
    return speech


def main(folder):
    streams, sizes = sounds(folder), []
    with tempfile.TemporaryDirectory() as scratch, Enginesmith(scratch) as service:
        service.deploy(folder / "model.onnx", name="vad", state="state=stateN")

        def send(number):
            speech = []
            with service.client() as client:
                for step, window in enumerate(streams[number]):
                    place = {"sequence_start": step == 0, "sequence_end": step == STEPS - 1}
                    inputs = {"input": window, "sr": RATE}
                    reply = service.infer("vad", inputs, client, sequence_id=number + 1, **place)
                    speech.append(output(reply, "output").item())
                    sizes.append(reply.json()["batch_size"])
            return speech

        alone = np.array([send(number) for number in range(STREAMS)])
        sizes.clear()
        with ThreadPoolExecutor(STREAMS) as pool:
            together = np.array(list(pool.map(send, range(STREAMS))))
    reference = Reference(folder / "model.onnx")
    right = np.array([by_hand(reference, sound) for sound in streams])
    print(f"Speech in {(right > 0.5).mean():.0%} of {right.size} steps.")
    print(f"Together, a step shared its run with {np.mean(sizes) - 1:.1f} others, on average.")
    print(f"Against each stream alone: off by {np.abs(together - alone).max():.1e} at most.")
    print(f"Against ONNX Runtime: off by {np.abs(together - right).max():.1e} at most.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
