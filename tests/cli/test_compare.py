"""The limits of `enginesmith compare`."""

import numpy as np

from enginesmith.api.comparison.answers import OutputTally
from enginesmith.cli.compare import Limits


def difference(old, new):
    tally = OutputTally([], [], 0)
    tally.add(np.float32([old]), np.float32([new]))
    return tally.result().model_dump()


def test_an_output_that_was_all_zeros_is_held_against_a_relative_limit():
    pairs = {"same": ([1, 2], [1, 2]), "still": ([0, 0], [0, 0]), "woke": ([0, 0], [0, 9])}
    report = {"compatible": True, "outputs": {name: difference(*p) for name, p in pairs.items()}}
    (breach,) = Limits(max_relative_error=0.01).breaches(report)
    assert breach.startswith("'woke' was all zeros")
