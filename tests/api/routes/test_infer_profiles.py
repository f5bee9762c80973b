"""Choosing among profiles, and tuning them from traffic."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import numpy as np
import pytest

from tests.support import models
from tests.support.service import output, refusal

PROFILES = """{
    "long": {"x": {"min": [1, 1], "opt": [2, 32], "max": [4, 64]}},
    "short": {"x": {"min": [1, 1], "opt": [2, 4], "max": [4, 8]}}
}"""


@pytest.fixture(scope="module")
def name(shared_service):
    return shared_service.deploy(models.scale(2, "N, L"), profiles=PROFILES)["model"]


@pytest.mark.parametrize(
    ("length", "asked", "used"), [(8, None, "short"), (9, None, "long"), (8, "long", "long")]
)
def test_a_request_gets_its_named_profile_or_the_tightest(service, name, length, asked, used):
    assert service.infer(name, {"x": np.ones((1, length))}, profile=asked).json()["profile"] == used


def test_a_shape_outside_the_profiles_is_told_their_ranges(service, name):
    named = service.infer(name, {"x": np.ones((1, 9))}, profile="short")
    assert "'x' has shape [1, 9]" in refusal(named, 422, "shape_outside_profile")
    assert "[1, 1] to [4, 8]" in named.json()["error"]
    text = refusal(service.infer(name, {"x": np.ones((1, 65))}), 422, "shape_outside_profile")
    assert "[4, 8]" in text
    assert "[4, 64]" in text
    assert "'short'" in refusal(
        service.infer(name, {"x": [[1]]}, profile="x"), 422, "unknown_profile"
    )


def test_more_rows_than_the_profile_takes_are_split_and_joined(service, name):
    x = np.arange(22).reshape(11, 2)
    assert np.array_equal(output(service.infer(name, {"x": x})), 2 * x)


@pytest.mark.parametrize(
    "fields",
    [
        {"dims": "N=3:3:4, L=2"},
        {"min_shapes": "x:3x2", "opt_shapes": "x:3x2", "max_shapes": "x:4x2"},
    ],
)
def test_the_other_ways_to_state_a_profile_are_enforced(service, fields):
    build = service.deploy(models.scale(2, "N, L"), **fields)
    assert build["profiles"] == {"default": {"x": {"min": [3, 2], "opt": [3, 2], "max": [4, 2]}}}
    assert refusal(
        service.infer(build["model"], {"x": np.ones((2, 2))}), 422, "shape_outside_profile"
    )
    x = np.arange(10).reshape(5, 2)  # The last piece would be too small by itself.
    assert np.array_equal(output(service.infer(build["model"], {"x": x})), 2 * x)


def test_tuning_adds_profiles_for_common_and_refused_shapes_under_load(service):
    name = service.deploy(models.scale(2, "N, L"), dims="N=1:2:4,L=1:32:64", pad="off")["model"]
    assert refusal(service.http.post(f"/models/{name}/tune"), 409, "nothing_to_tune")
    for length in [7] * 20 + [12, 100, 100]:
        service.infer(name, {"x": np.ones((1, length))})

    traffic = service.http.get(f"/models/{name}/traffic").json()
    assert (traffic["requests"], traffic["refused"], traffic["batch_sizes"]) == (23, 2, {"1": 21})
    assert traffic["shapes"][:2] == [
        {"inputs": {"x": [1, 7]}, "requests": 20, "refused": 0, "fits": True},
        {"inputs": {"x": [1, 100]}, "requests": 2, "refused": 2, "fits": False},
    ]
    assert traffic["suggested_profiles"] == {
        "tuned-1": {"x": {"min": [1, 1], "opt": [1, 100], "max": [4, 100]}},
        "tuned-2": {"x": {"min": [1, 7], "opt": [1, 7], "max": [4, 7]}},
    }

    tuned = Event()

    def keep_asking():
        with service.client() as client:
            while not tuned.wait(0.01):
                assert (output(service.infer(name, {"x": np.ones((1, 7))}, client)) == 2).all()

    with ThreadPoolExecutor() as pool:
        load = [pool.submit(keep_asking) for _ in range(2)]
        try:
            response = service.http.post(f"/models/{name}/tune?wait=true")
        finally:
            tuned.set()
    assert [client.exception() for client in load] == [None, None]
    assert response.status_code == 201, response.text
    assert list(response.json()["build"]["profiles"]) == ["default", "tuned-1", "tuned-2"]
    for length, profile in ((7, "tuned-2"), (12, "default"), (100, "tuned-1")):
        assert service.infer(name, {"x": np.ones((1, length))}).json()["profile"] == profile
    assert refusal(service.http.post(f"/models/{name}/tune"), 409, "nothing_to_tune")


def test_requests_that_the_model_cannot_take_do_not_block_tuning(service):
    positions = models.graph("""
        g (float[N, L] x) => (float[N, L] y)
        <float[12] table = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11}, int64[1] zero = {0}> {
            length = Shape<start = 1>(x)
            first = Slice(table, zero, length)
            y = Add(x, first)
        }""")
    name = service.deploy(positions, dims="N=1:2:4,L=2:4:8")["model"]
    for length in (20, 30):  # The first suggestion is cut back, and the second is left out.
        assert refusal(service.infer(name, {"x": np.ones((1, length))}), 422)
        build = (
            service.http.post(f"/models/{name}/tune?wait=true").raise_for_status().json()["build"]
        )
        assert [f["code"] for f in build["findings"] if f["severity"] == "warning"] == [
            "profile_cut"
        ]
        assert [ranges["x"]["max"] for ranges in build["profiles"].values()] == [[4, 8], [4, 12]]
        assert service.http.get(f"/models/{name}/traffic").json()["suggested_profiles"] == {}
