"""The unchanged gRPC clients of Triton."""

import ast
import asyncio
import queue
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
import tritonclient.grpc.aio
import tritonclient.http
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.support import hostile
from tests.support.models import accumulator, graph, scale
from tests.support.operations import NO_GPU
from tests.support.service import GRPC_DIRECT, Service, eventually

ADMIN = "admin-90c1"
KEY = {"authorization": f"Bearer {ADMIN}"}
ROWS = np.arange(8, dtype=np.float32).reshape(2, 4)
DIRECT = [*GRPC_DIRECT, ("grpc.max_receive_message_length", -1)]
HOSTILE = "__import__('os').getcwd()"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    settings = {"admin_keys": ADMIN, "max_request_bytes": 2**24, "environment": NO_GPU}
    with Service(tmp_path_factory.mktemp("grpc"), "--grpc-port", "0", **settings) as running:
        model = scale(2)
        metadata = {"names": "{0: \"it's\", 1: '猫'}", "imgsz": HOSTILE, "note": f"'+{HOSTILE}+'"}
        for key, value in metadata.items():
            model.metadata_props.add(key=key, value=value)
        running.deploy(model, name="double", files=[("labels", ("l.txt", "a\nb\nc\nd"))])
        yield running
        assert "Traceback" not in running.log


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.grpc, channel_args=DIRECT) as made:
        yield made


def tensor(name, array):
    made = triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
    return made.set_data_from_numpy(array)


def status_of(call, *arguments, headers=KEY, **options):
    with pytest.raises(InferenceServerException) as raised:
        call(*arguments, headers=headers, **options)
    return raised.value.status().removeprefix("StatusCode.")


def test_health_metadata_and_config(client):
    assert (client.is_server_live(), client.is_server_ready()) == (True, True)
    assert client.get_server_metadata(headers=KEY).name == "enginesmith"
    ready = [client.is_model_ready(name, headers=KEY) for name in ("double", "nobody")]
    assert ready == [True, False]
    described = client.get_model_metadata("double", "1", headers=KEY)
    assert (described.inputs[0].datatype, list(described.inputs[0].shape)) == ("FP32", [-1, 4])
    config = client.get_model_config("double", headers=KEY).config
    assert (config.max_batch_size, config.HasField("dynamic_batching")) == (2048, True)
    metadata = ast.literal_eval(config.parameters["metadata"].string_value)
    assert metadata == {"names": {0: "it's", 1: "猫"}, "note": f"'+{HOSTILE}+'"}


def test_inference_counts_as_that_of_http_does(server, client):
    def counted():
        (stats,) = client.get_inference_statistics("double", headers=KEY).model_stats
        return stats.inference_count

    before = counted()
    result = client.infer("double", [tensor("x", ROWS)], request_id="7", priority=1, headers=KEY)
    np.testing.assert_array_equal(result.as_numpy("y"), 2 * ROWS)
    assert (result.get_response().id, result.get_response().model_version) == ("7", "1")
    wanted = [triton.InferRequestedOutput("y", class_count=1)]
    best = client.infer("double", [tensor("x", ROWS)], outputs=wanted, headers=KEY).as_numpy("y")
    assert best.tolist() == [[b"6.000000:3:d"], [b"14.000000:3:d"]]
    assert counted() == before + 4
    assert "double" in {
        one.name for one in client.get_inference_statistics(headers=KEY).model_stats
    }


def test_large_tensors_and_strings(server, client):
    server.deploy(
        graph("g (float[N, 1000000] x, string[N] s) => (y, t) { y = Neg(x) t = Identity(s) }"),
        name="wide",
        dims="N=1:1:2",
    )
    x, words = (
        np.random.default_rng(0).random((2, 10**6), np.float32),
        np.array(["é".encode(), b""], object),
    )
    result = client.infer("wide", [tensor("x", x), tensor("s", words)], headers=KEY)
    np.testing.assert_array_equal(result.as_numpy("y"), -x)
    assert result.as_numpy("t").tolist() == words.tolist()
    too_large = [tensor("x", np.zeros((5, 10**6), np.float32))]
    assert status_of(client.infer, "wide", too_large) == "RESOURCE_EXHAUSTED"


def test_typed_contents(server):
    request = service_pb2.ModelInferRequest(model_name="double")
    given = request.inputs.add(name="x", datatype="FP32", shape=[2, 4])
    given.contents.fp32_contents.extend(ROWS.ravel())
    with grpc.insecure_channel(server.grpc, DIRECT) as channel:
        infer = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer
        assert infer(request, metadata=KEY.items()).raw_output_contents == [(2 * ROWS).tobytes()]
        given.contents.fp32_contents.pop()
        for raw in ([], [b""], [b"", b""]):
            request.raw_input_contents[:] = raw
            with pytest.raises(grpc.RpcError) as raised:
                infer(request, metadata=KEY.items())
            assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT
            assert "enginesmith-code" in dict(raised.value.trailing_metadata())


def test_errors_and_keys_have_their_status(server, client):
    good = [tensor("x", ROWS)]
    assert status_of(client.infer, "double", good, headers={}) == "UNAUTHENTICATED"
    assert status_of(client.infer, "nobody", good) == "NOT_FOUND"
    assert status_of(client.infer, "double", good, model_version="x") == "NOT_FOUND"
    assert status_of(client.infer, "double", [tensor("x", ROWS.T)]) == "INVALID_ARGUMENT"
    assert status_of(client.get_trace_settings) == "UNIMPLEMENTED"
    assert status_of(client.load_model, "double", config="{}") == "INVALID_ARGUMENT"
    made = server.http.post("/keys", json={"name": "team", "models": ["team-*"]}).json()
    team = {"authorization": f"Bearer {made['key']}"}
    assert status_of(client.infer, "double", good, headers=team) == "NOT_FOUND"
    assert status_of(client.unload_model, "double", headers=team) == "PERMISSION_DENIED"
    assert not client.get_model_repository_index(headers=team).models
    assert not client.get_inference_statistics(headers=team).model_stats


def test_a_deadline_or_a_cancellation_stops_the_run(server, client):
    server.deploy(hostile.loop(), name="loop")
    endless = [tensor("x", np.array(hostile.ENDLESS["x"], np.float32))]
    assert status_of(client.infer, "loop", endless, timeout=200_000) == "DEADLINE_EXCEEDED"
    assert status_of(client.infer, "loop", endless, client_timeout=0.5) == "DEADLINE_EXCEEDED"
    plain = [tensor("x", np.ones((1, 1), np.float32))]
    assert client.infer("loop", plain, headers=KEY, client_timeout=30).as_numpy("y") == 1
    assert 'status="499"} 1' in server.http.get("/metrics").text


def test_the_repository_and_what_stock_clients_begin_with(server, client):
    name = server.deploy(scale(3), name="stats")["model"]
    with tritonclient.http.InferenceServerClient(server.url.removeprefix("http://")) as over_http:
        for each in (client, over_http):
            each.unregister_system_shared_memory(headers=KEY)
            each.unregister_cuda_shared_memory("region", headers=KEY)
        assert over_http.get_system_shared_memory_status(headers=KEY) == []
        assert over_http.get_model_metadata(name, headers=KEY)["name"] == "stats"
        assert len(over_http.get_inference_statistics(headers=KEY)["model_stats"]) > 1
    assert not client.get_system_shared_memory_status(headers=KEY).regions

    def state():
        index = client.get_model_repository_index(headers=KEY).models
        return next(one.state for one in index if one.name == name)

    client.unload_model(name, headers=KEY)
    assert not client.is_model_ready(name, headers=KEY)
    server.http.get("/system")
    assert state() == "UNAVAILABLE"
    client.load_model(name, headers=KEY)
    assert state() == "READY"


def test_a_stream_keeps_its_order_and_its_sequences_and_outlives_an_error(server, client):
    name, replies = server.deploy(accumulator(), state="total=next_total")["model"], queue.Queue()
    client.start_stream(lambda result, error: replies.put(error or result), headers=KEY)
    for step in range(20):
        for sequence in (1, "two"):
            given = [tensor("x", np.full((1, 2), len(str(sequence)), np.float32))]
            client.async_stream_infer(name, given, sequence_id=sequence, sequence_start=not step)
        client.async_stream_infer("nobody", given)
    for step in range(1, 21):
        assert [replies.get(timeout=60).as_numpy("y")[0, 0] for _ in range(2)] == [step, 3 * step]
        assert "no model 'nobody'" in replies.get(timeout=60).message()
    client.stop_stream()


def test_a_message_that_cannot_be_parsed_is_refused_and_ends_its_stream(server):
    service, terms = "/inference.GRPCInferenceService", {"metadata": [*KEY.items()], "timeout": 30}
    sound = service_pb2.ModelInferRequest(model_name="nobody").SerializeToString()
    with grpc.insecure_channel(server.grpc, DIRECT) as channel:
        with pytest.raises(grpc.RpcError) as alone:
            channel.unary_unary(f"{service}/ModelInfer")(b"\xff", **terms)
        stream = channel.stream_stream(f"{service}/ModelStreamInfer")
        replies = stream(iter([sound, b"\xff"]), **terms)
        assert b"no model 'nobody'" in next(replies)
        with pytest.raises(grpc.RpcError) as streamed:
            next(replies)
    assert alone.value.code() == streamed.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_the_asyncio_client(server):
    async def requests():
        for factor in range(5):
            yield {"model_name": "double", "inputs": [tensor("x", ROWS * factor)]}

    async def scenario():
        async with triton.aio.InferenceServerClient(server.grpc, channel_args=DIRECT) as client:
            calls = (
                client.infer("double", [tensor("x", ROWS + n)], headers=KEY) for n in range(40)
            )
            firsts = [result.as_numpy("y")[0, 0] for result in await asyncio.gather(*calls)]
            streamed = client.stream_infer(requests(), headers=KEY)
            results = [result async for result, _ in streamed]
            for result in results:
                assert result.get_response().parameters["triton_final_response"].bool_param
            return firsts, [result.as_numpy("y")[0, 1] for result in results]

    with ThreadPoolExecutor() as pool:  # A browser's tests may have left a loop on this thread.
        answers = pool.submit(asyncio.run, scenario()).result()
    assert answers == (list(range(0, 80, 2)), list(range(0, 10, 2)))


def test_after_a_restart_all_that_fit_load_and_a_question_loads_the_rest(tmp_path):
    with Service(tmp_path, environment=NO_GPU) as service:
        names = [service.deploy(scale())["model"] for _ in range(10)]

        def loaded():
            engines = service.http.get("/system").json()["engines"]
            return {engine["model"] for engine in engines if engine["state"] == "ready"}

        service.restart()
        eventually(lambda: loaded() == set(names))
        for name in (names[0], names[-1]):
            service.http.patch(f"/models/{name}", json={"isolated": True})
        for name in names[1:-1]:
            service.http.delete(f"/models/{name}")
        service.environment["ENGINESMITH_MEMORY_BUDGET_MB"] = "70"
        service.restart()
        eventually(lambda: loaded() == {names[-1]})
        eventually(lambda: service.http.get(f"/v2/models/{names[0]}/ready").is_success)
