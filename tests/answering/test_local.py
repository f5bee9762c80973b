"""On a GPU, examples run at the shapes that clients' requests are padded to."""

from types import SimpleNamespace

import numpy as np
import pytest

from enginesmith.answering.local import run_as_served
from enginesmith.core.profiles import Profile, Range
from enginesmith.core.signature import Padding, Signature
from enginesmith.core.tensors import TensorSpec

SIGNATURE = Signature(
    [TensorSpec("ids", "INT64", (-1, -1))],
    [TensorSpec("doubled", "INT64", (-1, -1)), TensorSpec("total", "INT64", (-1,))],
    [Profile("default", {"ids": Range((1, 1), (8, 32), (32, 64))})],
    batchable=True,
    padding=Padding({"ids": 0}, {"ids": 1}, {"doubled": (1,), "total": ()}),
)


@pytest.mark.parametrize(
    ("is_on_gpu", "sent", "run"),
    [
        (True, (3, 14), (4, 16)),
        (True, (1, 17), (1, 32)),
        (True, (32, 64), (32, 64)),
        (False, (3, 14), (3, 14)),
    ],
)
def test_a_request_runs_at_its_warm_shape_and_gets_its_own_answer(is_on_gpu, sent, run):
    seen = []

    def answer(inputs, profile):
        seen.append((inputs["ids"].shape, inputs["ids"].dtype))
        return {"doubled": 2 * inputs["ids"], "total": inputs["ids"].sum(1)}

    ids = np.random.default_rng(0).integers(1, 9, sent)
    engine = SimpleNamespace(is_on_gpu=is_on_gpu, run=answer)
    outputs = run_as_served(engine, SIGNATURE, {"ids": ids}, None)
    assert seen == [(run, np.int64)]
    np.testing.assert_array_equal(outputs["doubled"], 2 * ids)
    np.testing.assert_array_equal(outputs["total"], ids.sum(1))
