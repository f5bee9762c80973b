"""Two answers agree only if their masks, key points and angles do."""

import numpy as np
import pytest

from enginesmith.tasks.comparing import Leeway
from enginesmith.tasks.detection.run_lengths import encode_runs
from enginesmith.tasks.detection.serve.comparer import DetectionComparer


def columns(first, last, form=encode_runs):
    runs = np.array([first, last - first, 100 - last]) * 100
    return {"size": [100, 100], "counts": form(runs)}


@pytest.mark.parametrize("tolerance", [0.02, None])
@pytest.mark.parametrize(
    ("key", "actual", "near", "far"),
    [
        ("mask", columns(10, 50), columns(11, 50, list), columns(40, 80)),
        ("mask", columns(10, 50), columns(10, 51), {"size": [100, 100], "counts": "~"}),
        ("keypoints", [[9.0, 9.0, 0.5]], [[11, 9, 0.51]], [[60, 9, 0.5]]),
        ("angle", 0.01, np.pi - 0.01, 0.6),
    ],
)
def test_answers_are_compared_by_them_too(key, actual, near, far, tolerance):
    def differences(value):
        one = {"index": 0, "label": None, "score": 0.9, "box": [0.0, 0.0, 100.0, 100.0]}
        rows = [one | {key: value}], [one | {key: actual}]
        return DetectionComparer().compare_row(*rows, Leeway(tolerance)).differences

    assert not differences(near)
    assert differences(far)
