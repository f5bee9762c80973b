"""precision=auto, and the timings that it chooses by."""

import numpy as np
import pytest

from enginesmith.builder.worker.precisions import choose
from enginesmith.core.speed import PrecisionCandidate
from enginesmith.verification.cases import Case
from enginesmith.verification.timing import time_engine
from tests.runner.stand_in import StandInEngine, signature
from tests.support import models
from tests.support.service import output


@pytest.mark.parametrize(
    ("fp16", "int8", "fails", "winner"),
    [
        (2, 3, None, "int8"),
        (2, 1.6, None, "fp16"),
        (2, 2.05, None, "fp16"),
        (2, 3, "int8", "fp16"),
        (0.5, 1.04, None, "model"),
        (2, 1.5, "fp16", "int8"),
    ],
)
def test_the_fastest_that_verifies_wins(fp16, int8, fails, winner):
    speeds = {"model": 1, "fp16": fp16, "int8": int8}
    rows = [
        PrecisionCandidate(name, reason="Wrong." if name == fails else None, speedup=speed)
        for name, speed in speeds.items()
    ]
    table = choose(rows)
    assert [row.precision for row in table if row.chosen] == [winner]
    assert all(bool(row.reason) != row.chosen for row in table)


@pytest.mark.parametrize(
    ("has_lanes", "asked", "way"),
    [(True, True, "lane"), (True, False, None), (False, True, "plain")],
)
def test_a_build_times_an_engine_as_it_will_serve(fake_graphs, has_lanes, asked, way):
    engine, x = StandInEngine(has_lanes), np.ones((8, 4), np.float32)
    timings = time_engine(
        engine.load(signature()), signature(), [Case({"x": x}, {"y": 2 * x}, (0,))], asked
    )
    assert [one.batch_size for one in timings] == ([1, 2, 4, 8, 16, 32] if way else [])
    assert {kind for kind, _ in engine.runs} == {way} - {None}
    assert len(engine.lanes) == (way == "lane")


def test_a_precision_that_does_not_verify_loses_and_the_table_says_why(service):
    model = models.graph("""
        g (float[N, 2] x) => (float[N, 2] y) <float[2, 2] w = {0.1, 0.7, 0.3, 0.9}> {
            y = MatMul(x, w)
        }""")
    build = service.deploy(model, precision=" Auto", tolerance="0.000001", refit="true")
    own, fp16, int8 = build["precisions"]
    assert (build["options"]["precision"], build["precision"]) == ("auto", "model")
    assert (own["chosen"], own["timings"]) == (True, build["speed"]["timings"])
    assert "answers differ" in fp16["reason"]
    assert "no sample" in int8["reason"]
    np.testing.assert_allclose(output(service.infer(build["model"], {"x": [[1, 0]]})), [[0.1, 0.7]])

    model.graph.initializer[0].float_data[0] = 0.5
    assert service.deploy(model, path=f"/models/{build['model']}/refit")["precision"] == "model"
