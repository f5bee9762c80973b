"""Dynamic batching, through HTTP, with two API processes."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support import models
from tests.support.batches import together
from tests.support.builds import CASES
from tests.support.reference import Reference
from tests.support.service import output, refusal


@pytest.fixture(scope="module")
def doubler(shared_service):
    return shared_service.deploy(models.scale(2, "N, L"))["model"]


def rows(count, length=4):
    return [{"inputs": {"x": np.full((1, length), number)}} for number in range(count)]


def batch_sizes(replies):
    return [reply.json()["batch_size"] for reply in replies]


def test_both_api_processes_feed_one_batch(service, doubler):
    replies = together(service, doubler, rows(32))
    assert batch_sizes(replies) == [32] * 32
    assert [output(reply)[0, 0] for reply in replies] == list(range(0, 64, 2))
    # A request id begins with its process's own prefix.
    assert len({reply.headers["x-request-id"].split("-")[0] for reply in replies}) == 2


def test_a_batch_stays_within_the_profile(service, doubler):
    assert sorted(batch_sizes(together(service, doubler, rows(40)))) == [8] * 8 + [32] * 32


@pytest.mark.parametrize(("pad", "size"), [("off", 5), (None, 10), (" Auto", 10)])
def test_a_mix_of_shapes_does_not_break_batches_up(service, pad, size):
    doubler = service.deploy(models.scale(2, "N, L"), pad=pad)["model"]
    mixed = [request for pair in zip(rows(5, 3), rows(5, 4), strict=True) for request in pair]
    replies = together(service, doubler, mixed)
    assert batch_sizes(replies) == [size] * 10
    assert [output(reply).shape[1] for reply in replies] == [3, 4] * 5


def test_streams_share_a_run_along_their_states_second_axis(service):
    path, random = CASES / "vad_cell_state.onnx", np.random.default_rng(0)
    name, reference = service.deploy(path)["model"], Reference(path)
    feeds = [
        {
            "input": random.standard_normal((rows, 64), np.float32),
            "state": random.standard_normal((2, rows, 4), np.float32),
            "gain": np.array(gain, np.float32),
        }
        for rows, gain in ((1, 1), (2, 3), (3, 1), (4, 3), (70, 2))
    ]
    replies = together(service, name, [{"inputs": feed} for feed in feeds])
    assert batch_sizes(replies)[:4] == [4, 6, 4, 6]
    for feed, reply in zip(feeds, replies, strict=True):
        for tensor, expected in reference(feed).items():
            np.testing.assert_allclose(output(reply, tensor), expected, atol=1e-5)
    assert service.http.get(f"/v2/models/{name}/config").json()["max_batch_size"] == 0


def test_one_clients_infinity_changes_no_other_answer(service):
    model = models.graph("""
        g (float[N, 4] x) => (float[N, 4] y) <float zero = {0}> {
            each = IsInf(x)
            count = Cast <to = 1> (each)
            [any] most = ReduceMax(count)
            found = Cast <to = 9> (most)
            y = Where(found, zero, x)
        }""")
    build = service.deploy(model)
    assert not build["batching"]
    assert any("node 'any'" in finding["message"] for finding in build["findings"])
    replies = together(service, build["model"], [{"inputs": {"x": [["Infinity"] * 4]}}, *rows(3)])
    assert [output(reply)[0, 0] for reply in replies] == [0, 0, 1, 2]


def test_a_lack_of_memory_is_the_services_fault(service):
    model = models.graph("""
        g (int64[N] count) => (float[M] y) {
            total = ReduceProd(count)
            y = ConstantOfShape(total)
        }""")
    name = service.deploy(model, dims="N=1:1:2")["model"]
    assert "memory" in refusal(service.infer(name, {"count": [2**25, 2**25]}), 503, "out_of_memory")
    assert output(service.infer(name, {"count": [2, 3]})).shape == (6,)


def test_a_request_that_fails_after_its_run_is_not_counted_as_answered(service):
    name = service.deploy(models.identity("int64", "N, 600"))["model"]
    assert refusal(service.infer(name, {"x": np.ones((1, 600), int)}, top_k=1), 422)
    tensor = {"name": "x", "datatype": "INT64", "shape": [512, 600], "data": [1] * 512 * 600}
    wish = {"name": "y", "parameters": {"classification": 600}}
    body = {"inputs": [tensor], "outputs": [wish]}
    assert refusal(service.http.post(f"/v2/models/{name}/infer", json=body), 422)
    (usage,) = service.http.get(f"/models/{name}/usage").json()["versions"]
    assert (usage["requests"], usage["rows"], usage["runs"]) == (0, 0, {"1": 1, "64": 8})
    assert usage["failures"] == {"invalid_request": 1, "too_many_classes": 1}


def test_urgent_requests_go_first(service, doubler):
    replies = together(service, doubler, [*rows(35), {**rows(1)[0], "priority": 1}])
    assert batch_sizes(replies)[-1] == 32


def test_an_expired_request_never_runs(service, doubler):
    late, *others = together(service, doubler, [{**rows(1)[0], "timeout_ms": 1}, *rows(2)])
    assert refusal(late, 504, "deadline_passed")
    assert batch_sizes(others) == [2, 2]


def test_rows_that_touch_each_other_slightly_are_never_batched(service):
    build = service.deploy(models.leaking(1e-6))
    assert not build["batching"]
    replies = together(service, build["model"], rows(4))
    assert batch_sizes(replies) == [1] * 4
    assert output(replies[0]).tolist() == [[0, 0, 0, 0]]
    assert refusal(
        service.infer(build["model"], {"x": np.ones((2049, 4))}), 422, "shape_outside_profile"
    )


def test_batching_can_be_turned_off(service):
    name = service.deploy(models.scale(), batching="off")["model"]
    assert batch_sizes(together(service, name, rows(3))) == [1] * 3


def test_only_the_request_at_fault_fails_with_its_batch(service):
    build = service.deploy(models.fragile())
    assert build["batching"]
    values = [1, 2, 1e30, 3]
    replies = together(service, build["model"], [{"inputs": {"x": [[x]]}} for x in values])
    assert "Gather" in refusal(replies.pop(2), 422, "inference_failed")
    assert [output(reply).item() for reply in replies] == [1, 2, 3]


def test_padding_joins_unequal_lengths_and_cuts_the_answers_back(service):
    name = service.deploy(models.masked_sum(), pad="x:0,mask:0", dims="N=1:4:8,L=1:16:40")["model"]
    lengths = [1, 5, 16, 17, 33, 40]
    inputs = [{"x": np.arange(1, n + 1)[None], "mask": np.ones((1, n), int)} for n in lengths]
    replies = together(service, name, [{"inputs": tensors} for tensors in inputs])
    assert batch_sizes(replies) == [3, 3, 3, 1, 2, 2]
    for reply, tensors, n in zip(replies, inputs, lengths, strict=True):
        assert np.array_equal(output(reply), 2 * tensors["x"])
        assert output(reply, "total").tolist() == [[n * (n + 1)]]


def test_large_tensors_reach_their_own_clients(service, doubler):
    def ask(seed):
        random = np.random.default_rng(seed)
        with service.client() as client:
            for _ in range(10):
                x = random.random((random.integers(1, 4), 20_000), np.float32)
                assert np.array_equal(
                    service.infer_arrays(doubler, {"x": x}, client)[0]["y"], 2 * x
                )

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(ask, range(12))) == [None] * 12
