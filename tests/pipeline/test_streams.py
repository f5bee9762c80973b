"""A pipeline that yields, and clients that stream, lag or hang up."""

import json
import queue

import numpy as np
import pytest
import tritonclient.grpc as triton

import enginesmith
from tests.api.test_grpc import DIRECT, tensor
from tests.support.pipelines import ADMIN, ROW, run_code, values
from tests.support.service import eventually, refusal

# Its second result waits until another request has set the event.
GATED = """
notes["gate"] = asyncio.Event()
yield {"word": "first", "y": (await models["double"](x=[[1]]))["y"]}
await notes["gate"].wait()
yield {"word": "second", "y": [[3.0], [4.0]]}
"""
OPEN_GATE = "notes['gate'].set(); yield {}"


@pytest.fixture
def client(server):
    with enginesmith.Client(server.url, ADMIN, trust_env=False) as made:
        yield made


def note(server, name):
    return values(run_code(server, f"yield {{'n': notes.get('{name}', 0)}}", "yielding"))["n"][0]


def test_each_result_is_an_event_at_once(server, client):
    events = client.infer_stream("yielding", {"code": GATED})
    first = next(events)
    assert (first["model"], first["outputs"]["y"]["data"]) == ("yielding", [[2]])
    run_code(server, OPEN_GATE, "yielding")
    assert [event["outputs"]["word"]["data"] for event in events] == ["second"]

    assert len(list(client.infer_stream("double", {"x": ROW}))) == 1
    assert list(client.infer_stream("yielding", {"code": "return; yield"})) == []
    (event,) = client.infer_stream("yielding", {"code": "yield {'t': 'a\\n\\n\\u2028' * 99999}"})
    assert event["outputs"]["t"]["data"] == "a\n\n\u2028" * 99999


def test_other_clients_get_the_results_joined(server):
    code = "yield {'word': 'a', 'y': []}; yield {'word': ['b', 'c'], 'y': [[1, 2]]}"
    assert values(run_code(server, code, "yielding")) == {"word": ["a", "b", "c"], "y": [[1, 2]]}
    code = "yield {'y': [[1]]}; yield {'y': [[1, 2]]}"
    assert "Ask for a stream" in refusal(run_code(server, code, "yielding"), 422)
    endless = run_code(server, "while True: yield {}", "yielding", {"timeout_ms": 200})
    refusal(endless, 504, "deadline_passed")


def test_an_error_keeps_its_status_until_the_first_event(server, client):
    def ask(code):
        body = {"model": "yielding", "inputs": {"code": code}}
        return server.http.post("/infer", json=body, headers={"Accept": "text/event-stream"})

    refusal(ask("raise BadRequest('No.'); yield"), 422)
    late = ask("yield {'n': 1}; raise BadRequest('No.')")
    assert late.headers["content-type"] == "text/event-stream"
    _, error, end = late.text.split("\n\n")
    assert (error.partition("\n")[0], end) == ("event: error", "")
    assert json.loads(error.partition("data: ")[2])["code"] == "invalid_input"
    with pytest.raises(enginesmith.InvalidInput, match="no output 'm'"):
        list(client.infer_stream("yielding", {"code": "yield {'n': 1}"}, outputs=["m"]))
    events = client.infer_stream("yielding", {"code": GATED}, timeout_ms=1000)
    with pytest.raises(enginesmith.DeadlinePassed):
        list(events)
    events = client.infer_stream("yielding", {"code": "yield {'n': 1}; os._exit(7)"})
    next(events)
    with pytest.raises(enginesmith.ServiceError, match="exited with code 7"):
        next(events)


def test_a_client_that_stops_reading_holds_it_back_and_one_that_hangs_up_ends_it(server, client):
    code = """
    try:
        for notes["sent"] in range(1, 10000):
            yield {"text": "x" * 2**18}
    finally:
        notes["ended"] = 1
    """
    events = client.infer_stream("yielding", {"code": code})
    next(events)
    held_at = eventually(
        lambda: len(counts := {note(server, "sent") for _ in range(20)}) == 1 and counts
    )
    assert max(held_at) < 200
    assert not note(server, "ended")
    events.close()
    eventually(lambda: note(server, "ended"))
    assert note(server, "sent") < 200


def test_grpc_streams_results_past_requests_that_wait(server):
    replies = queue.Queue()

    def send(code, request_id, **options):
        given = [tensor("code", np.array([code], object))]
        client.async_stream_infer("yielding", given, request_id=request_id, **options)

    def receive():
        result, error = replies.get(timeout=60)
        if error:
            return error.message()
        reply, word = result.get_response(), result.as_numpy("word")
        is_final = reply.parameters["triton_final_response"].bool_param
        return reply.id, word if word is None else word.item(), is_final

    with triton.InferenceServerClient(server.grpc, channel_args=DIRECT) as client:
        client.start_stream(
            lambda result, error: replies.put((result, error)),
            headers={"authorization": f"Bearer {ADMIN}"},
        )
        send(GATED, "a", enable_empty_final_response=True)
        assert receive() == ("a", b"first", False)
        send("yield {'word': 'between'}; raise BadRequest('No.')", "b")
        assert receive() == ("b", b"between", False)
        run_code(server, OPEN_GATE, "yielding")
        assert [receive() for _ in range(3)] == [("a", b"second", False), ("a", None, True), "No."]

        send("try:\n yield {'word': 'c'}\n await asyncio.Future()\nfinally: notes['cut'] = 1", "c")
        assert receive() == ("c", b"c", False)
        client.stop_stream(cancel_requests=True)
    eventually(lambda: note(server, "cut"))
