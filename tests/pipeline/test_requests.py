"""What a pipeline is given, what it may give, and how its calls run."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc as triton

import enginesmith
from tests.api.test_grpc import DIRECT, tensor
from tests.support import detectors, text
from tests.support.pipelines import ADMIN, RETURNING, ROW, deploy_pipeline, run_code, values
from tests.support.service import eventually, npy, output, refusal

DESCRIBE = """
def describe(value):
    if isinstance(value, np.ndarray):
        return f"{value.dtype} {value.shape} {value.tolist()}"
    return repr(value)
return {name: describe(value) for name, value in inputs.items()}
"""
DECLARING = """
from pathlib import Path
from helper import shout

INPUTS = {"page": "FILE", "more": "files?", "threshold": "FP32?", "word": "BYTES [-1] ?"}
OUTPUTS = {"size": "INT32[-1]", "boxes": "FP32[-1,4]", "said": "BYTES?"}
SUFFIX = Path(__file__).with_name("suffix.txt").read_text()

async def infer(inputs, models):
    sizes = [len(one) for one in (inputs["page"], *inputs.get("more", []))]
    boxes = [[inputs["threshold"]] * 4] if "threshold" in inputs else []
    said = {"said": [shout(one) + SUFFIX for one in inputs["word"]]} if "word" in inputs else {}
    return {"size": sizes, "boxes": boxes, **said}
"""


def b64(content):
    return {"b64": base64.b64encode(content).decode()}


def statistics_of(server, model):
    (found,) = server.http.get(f"/v2/models/{model}/stats").json()["model_stats"]
    return np.array([found["inference_count"], found["execution_count"]])


def test_every_protocol_reaches_a_pipeline(server):
    rows = np.arange(8, dtype=np.float32).reshape(2, 4)
    reply = server.infer("chain", {"x": rows})
    assert (output(reply) == 6 * rows).all()
    assert (reply.json()["backend"], reply.json()["version"]) == ("python", 1)
    assert (server.infer_arrays("chain", {"x": rows})[0]["y"] == 6 * rows).all()
    with enginesmith.Client(server.url, ADMIN, trust_env=False) as client:
        assert client.infer("chain", {"x": ROW})["y"].tolist() == [[6, 12, 18, 24]]
    with triton.InferenceServerClient(server.grpc, channel_args=DIRECT) as grpc:
        answer = grpc.infer(
            "chain", [tensor("x", rows)], headers={"authorization": f"Bearer {ADMIN}"}
        )
    assert (answer.as_numpy("y") == 6 * rows).all()

    described = server.http.get("/v2/models/chain").json()
    assert described["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 4]}]
    assert server.http.get("/v2/models/chain/config").json()["backend"] == "python"
    assert server.http.get("/models/chain/traffic").json()["suggested_profiles"] == {}
    assert 'model="chain"' in server.http.get("/metrics").text
    ranked = server.infer("chain", {"x": ROW}, top_k=1).json()["outputs"]["y"]["classes"]
    assert ranked[0][0]["index"] == 3
    refusal(server.infer("chain", {"x": ROW}, outputs=["z"]), 422, "unknown_output")
    refusal(server.infer("chain", {"x": ROW}, threshold=0.5), 422, "invalid_request")
    refusal(server.infer("chain", {"x": [1, 2]}), 422, "wrong_rank")
    refusal(server.http.post("/v1/embeddings", json={"model": "chain", "input": "a"}), 422)


def test_undeclared_inputs_arrive_as_they_were_sent(server):
    sent = {"n": 3, "f": [1, 0.5], "b": True, "s": "NaN", "t": [["é"]], "e": []}
    sent |= {"typed": {"datatype": "UINT8", "shape": [1, 2], "data": [1, 2]}}
    sent |= {"file": b64(b"\xff"), "files": [b64(b"a")]}
    assert values(run_code(server, DESCRIBE, **sent)) == {
        "n": "int64 () 3",
        "f": "float64 (2,) [1.0, 0.5]",
        "b": "bool () True",
        "s": "object () NaN",
        "t": "object (1, 1) [['é']]",
        "e": "float64 (0,) []",
        "typed": "uint8 (1, 2) [[1, 2]]",
        "file": r"b'\xff'",
        "files": "[b'a']",
    }
    files = [("one", b"a"), ("two", b"b"), ("two", b"c"), ("array", npy(np.float16([2])))]
    form = {"model": "returning", "code": DESCRIBE, "iou": "en"}
    assert values(server.http.post("/infer", data=form, files=files)) == {
        "iou": "object () en",
        "one": "b'a'",
        "two": "[b'b', b'c']",
        "array": "float16 (1,) [2.0]",
    }
    with enginesmith.Client(server.url, ADMIN, trust_env=False) as client:
        given = {"code": DESCRIBE, "file": b"\xff", "words": ["a"]}
        described = {name: one.item() for name, one in client.infer("returning", given).items()}
    assert described == {"file": r"b'\xff'", "words": "object (1,) ['a']"}
    for wrong in ([[1], [1, 2]], [1, "a"], None, {"a": 1}, {"b64": "!"}):
        assert "'x'" in refusal(run_code(server, DESCRIBE, x=wrong), 422)


def test_declarations_are_checked_and_data_lies_beside_the_code(server):
    data = {"suffix.txt": "!", "helper.py": "shout = str.upper"}
    code = "\ufeff".encode() + DECLARING.replace("\n", "\r\n").encode()
    name = deploy_pipeline(server, code, data=data)["model"]
    form = {"model": name, "threshold": ".5", "word": "hi"}
    reply = server.http.post("/infer", data=form, files=[("page", b"abc"), ("more", b"de")])
    assert values(reply) == {"size": [3, 2], "boxes": [[0.5] * 4], "said": ["HI!"]}
    outputs = server.infer(name, {"page": [b64(b"a")]}).json()["outputs"]
    assert (outputs["size"]["datatype"], outputs["boxes"]["shape"]) == ("INT32", [0, 4])
    with enginesmith.Client(server.url, ADMIN, trust_env=False) as client:
        assert client.infer(name, {"page": b"text"})["size"].tolist() == [4]
    refusal(server.infer(name, {}), 422, "missing_input")
    refusal(server.infer(name, {"page": b64(b"a"), "pages": 1}), 422, "unknown_input")
    refusal(server.infer(name, {"page": [1]}), 422, "wrong_type")
    refusal(server.infer(name, {"page": [b64(b"a")] * 2}), 422, "invalid_shape")
    refusal(server.infer(name, {"page": b64(b"a"), "threshold": "high"}), 422, "wrong_type")


@pytest.mark.parametrize(
    ("code", "status", "error_code", "words"),
    [
        ("raise BadRequest('Send a WAV.')", 422, "invalid_input", "Send a WAV."),
        ("inputs['page']", 422, "missing_input", "'page'"),
        ("await models['double'](z=1)", 422, "unknown_input", "call of 'double'"),
        ("await models['double'](x=[['a']])", 422, "wrong_type", "holds strings"),
        ("await models['double'].options(colour=1)(x=1)", 422, "invalid_request", "colour"),
        ("await models['double'].options(profile='p').options()(x=[[1]])", 422, None, "profile"),
        ("await models['double'].options(top_k=1)(x=[[1]])", 422, "invalid_request", "argsort"),
        ("await models['double']([[1]])", 500, "pipeline_failed", "by name"),
        ("await asyncio.to_thread(asyncio.run, models['double']())", 500, None, "another event"),
        ("async def f(): sys.exit(4)\nawait asyncio.gather(f())", 500, None, "SystemExit"),
        ("models['triple']", 500, "pipeline_failed", "not in its uses"),
        ("1 / 0", 500, "pipeline_failed", "Line 13 raised ZeroDivisionError"),
        ("sys.exit(3)", 500, "pipeline_failed", "SystemExit"),
        ("raise asyncio.CancelledError", 500, "pipeline_failed", "CancelledError"),
        ("return [1]", 500, "pipeline_failed", "returned a list"),
        ("return {'y': [[1], [1, 2]]}", 500, "pipeline_failed", "Pad lists"),
        ("return {'y': [1, 'a']}", 500, "pipeline_failed", "no regular array"),
        ("return {'y': '\\ud800'}", 500, "pipeline_failed", "UnicodeEncodeError"),
        ("return {'\\ud800': 1}", 500, "pipeline_failed", "by name"),
    ],
)
def test_a_failure_says_what_is_wrong(server, code, status, error_code, words):
    process = server.runner("returning").pid
    assert words in refusal(run_code(server, code), status, error_code)
    assert server.runner("returning").pid == process
    assert "ZeroDivision" not in words or "in infer\n" in server.log


def test_calls_made_together_share_batches_with_each_other(server):
    before = statistics_of(server, "double")
    code = """
    calls = [models["double"](x=[[n, n]]) for n in range(600)]
    return {"y": [answer["y"][0, 0] for answer in await asyncio.gather(*calls)]}
    """
    assert values(run_code(server, code))["y"] == list(range(0, 1200, 2))
    rows, runs = statistics_of(server, "double") - before
    assert rows == 600
    assert runs < rows / 2


def test_calls_have_the_priority_of_their_request(server):
    # Calls of unlike lengths share no batch, so each takes its own turn.
    code = """
    async def call(length):
        await models["double"](x=np.ones((1, length), np.float32))
        notes["order"].append(length)

    calls = asyncio.gather(*map(call, inputs["lengths"].tolist()))
    notes["waiting"] += 1
    await calls
    return {}
    """
    run_code(server, "notes.update(order=[], waiting=0); return {}")
    runner = server.runner("double")

    def have_called(count):
        return values(run_code(server, "return {'n': notes['waiting']}"))["n"] == count

    with ThreadPoolExecutor() as threads:
        runner.suspend()
        try:
            threads.submit(run_code, server, code, lengths=list(range(2, 62)))
            eventually(lambda: have_called(1))
            threads.submit(run_code, server, code, options={"priority": 1}, lengths=[1])
            eventually(lambda: have_called(2) and have_called(2))
        finally:
            runner.resume()
    order = values(run_code(server, "return {'order': notes['order']}"))["order"]
    assert len(order) == 61
    assert order.index(1) < 20


def test_requests_run_side_by_side_in_one_process(server):
    code = """
    await notes.setdefault("barrier", asyncio.Barrier(8)).wait()
    return await models["chain"](x=inputs["x"])
    """
    with ThreadPoolExecutor(8) as threads:
        replies = threads.map(lambda n: run_code(server, code, x=[[n] * 4]), range(8))
    assert [output(reply)[0, 0] for reply in replies] == [6 * n for n in range(8)]


def test_large_tensors_pass_through_shared_memory_and_go_back(server):
    code = """
    def is_shared(array):
        lines = [line for line in open("/proc/self/maps") if "enginesmith-tensors" in line]
        spans = [[int(end, 16) for end in line.split()[0].split("-")] for line in lines]
        return any(low <= array.ctypes.data < high for low, high in spans)

    first = (await models["double"](x=inputs["x"]))["y"]
    first += 1
    passed, sliced, computed = await asyncio.gather(
        models["double"](x=first), models["double"](x=first[1:]), models["double"](x=first.T.T * 2)
    )
    if "keeps" in inputs:
        notes.setdefault("kept", []).append(passed["y"])
    return {"passed": passed["y"], "sliced": sliced["y"], "computed": computed["y"][:, ::2],
            "shared": is_shared(inputs["x"]) and is_shared(passed["y"])}
    """
    with enginesmith.Client(server.url, ADMIN, trust_env=False) as client:

        def ask(seed, **more):
            x = np.random.default_rng(seed).random((4, 65536), np.float32)
            answer, first = client.infer("returning", {"code": code, "x": x, **more}), 2 * x + 1
            assert (answer["passed"] == 2 * first).all()
            assert (answer["sliced"] == 2 * first[1:]).all()
            assert (answer["computed"] == 4 * first[:, ::2]).all()
            return answer["shared"].item()

        # Together these are several times the shared memory.
        assert all(ask(seed) for seed in range(16))
        # A pipeline that keeps its arrays gets copies in the end, and its answers stay right.
        assert not [ask(seed, keeps=1) for seed in range(28)][-1]
        assert run_code(server, "del notes['kept']; return {}").is_success
        assert ask(0)


def test_a_call_takes_text_and_pictures(server):
    embedder = server.deploy(text.encoder(), task="embed", files=[text.tokenizer_part()])["model"]
    finder = server.deploy(detectors.yolo(names=detectors.NAMES), task="detect")["model"]
    name = deploy_pipeline(server, RETURNING, uses=f"{embedder},{finder}")["model"]
    code = f"""
    import json
    vectors = await models["{embedder}"].options(dimensions=4)(text=["a cat", "the dog ran"])
    found = await models["{finder}"](x=inputs["picture"])
    return {{"vectors": vectors["embedding"], "found": json.dumps(found["detections"])}}
    """
    picture = b64(detectors.scene((64, 64), red=(8, 8, 30, 30)))
    answer = values(run_code(server, code, name, picture=picture))
    direct = server.infer(embedder, {"text": ["a cat", "the dog ran"]}, dimensions=4)
    assert answer["vectors"] == output(direct, "embedding").tolist()
    detections = server.infer(finder, {"x": picture}).json()["detections"]
    assert json.loads(answer["found"]) == detections != [[]]
