"""Answers are counted in bulk, and none is lost or counted twice."""

import pytest

from enginesmith.api.counts import Counts
from enginesmith.ipc.control_messages import Ping
from enginesmith.ipc.runner_messages import Reply


@pytest.mark.parametrize("requests", [1, 128, 300])
def test_each_answer_is_handed_over_once(requests):
    counts = Counts()
    for number in range(requests):
        led = Reply(1, [], [], "wide", 32, 0.0, 0.5, leads=True)
        joined = Reply(2, [], [], "narrow", 8, 0.002, 0.25, leads=False)
        counts.note_answer("m", 1, "build", ([led, joined], 40, 2.0, 100.0 + number))
    usage = counts.take(Ping(0)).usage["m"][1]
    assert (usage.rows, usage.profiles) == (40 * requests, {"narrow": requests})
    assert {size: tally.count for size, tally in usage.runs.items()} == {32: requests}
    for histogram, seconds in ((usage.latency, 2), (usage.queue, 0.002), (usage.compute, 0.25)):
        assert sum(histogram.counts) == max(histogram.counts) == requests
        assert histogram.seconds == pytest.approx(seconds * requests)
    assert usage.last_used["build"] == usage.last_request == 99 + requests
    assert counts.take(Ping(1)).usage == {}
