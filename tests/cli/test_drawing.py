"""A detector's objects on the terminal, and on their picture."""

import io

import numpy as np
import pytest
from PIL import Image

from enginesmith.cli.answers import draw_boxes, show_reply
from enginesmith.tasks.detection.run_lengths import encode_runs
from tests.support.detectors import scene

TIMING = {"queue_ms": 0, "compute_ms": 0}
REPLY = {"model": "m", "version": 1, "backend": "b", "profile": "p", "timing": TIMING}
COLUMNS_60_TO_80 = {"size": [200, 200], "counts": encode_runs(np.array([12000, 4000, 24000]))}


@pytest.mark.parametrize(
    ("extra", "words", "marked", "clear"),
    [
        ({"mask": COLUMNS_60_TO_80}, "4000 pixels", (70, 110), (90, 110)),
        ({"keypoints": [[70, 110, 0.9], [90, 110, 0.1]]}, "1 of 2 seen", (70, 110), (90, 110)),
        ({"angle": np.pi / 4}, "45.0 degrees", (135, 135), (150, 100)),
    ],
)
def test_masks_points_and_angles_are_shown(tmp_path, capsys, extra, words, marked, clear):
    found = [{"index": 0, "label": None, "score": 0.9, "box": [50, 80, 150, 120]} | extra]
    show_reply(REPLY | {"outputs": {}, "detections": [[], found]}, ["none.png", "a.png"])
    assert words in capsys.readouterr().out
    draw_boxes([("a.png", scene((200, 200)))], [found], tmp_path)
    drawn = Image.open(io.BytesIO((tmp_path / "1-a.png").read_bytes()))
    assert drawn.getpixel(clear) == (0, 255, 0) != drawn.getpixel(marked)
