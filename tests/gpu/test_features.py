"""Text, state, defaults, replicas and precision=auto, on TensorRT."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support import models, text
from tests.support.builds import normal, save_graph
from tests.support.operations import Load
from tests.support.reference import Reference, relative_error
from tests.support.service import eventually, output

pytestmark = pytest.mark.gpu


def test_texts_of_many_lengths_get_their_own_vectors(gpu):
    build = gpu.deploy(text.encoder(), task="embed", files=[text.tokenizer_part()])
    sentences = text.sentences(100)
    reply = gpu.http.post("/v1/embeddings", json={"model": build["model"], "input": sentences})
    vectors = [item["embedding"] for item in reply.json()["data"]]
    assert build["device"] == "gpu"
    np.testing.assert_allclose(vectors, text.unit(text.means(sentences)), atol=0.002)


def test_sequences_keep_their_own_sums_on_two_replicas(gpu):
    name = gpu.deploy(models.accumulator(), state="total=next_total")["model"]
    gpu.http.patch(f"/models/{name}", json={"replicas": 2})

    def runners():
        engines = gpu.http.get("/system").json()["engines"]
        return [e["state"] for e in engines if e["model"] == name and e["gpu"] is not None]

    def sums(number):
        x = {"x": [[number, 0]]}
        replies = [gpu.infer(name, x, sequence_id=number, sequence_start=not n) for n in range(9)]
        return [output(reply)[0, 0] for reply in replies]

    eventually(lambda: runners() == ["ready", "ready"])
    with ThreadPoolExecutor(16) as pool:
        found = list(pool.map(sums, range(1, 33)))
    assert found == np.outer(range(1, 33), range(1, 10)).tolist()


def test_an_input_with_a_stored_default_may_be_left_out(gpu):
    build, x = gpu.deploy(models.with_defaults()), {"x": [[1, 2], [3, 4]]}
    assert build["device"] == "gpu"
    assert output(gpu.infer(build["model"], x)).tolist() == [[12, 24], [16, 28]]
    assert output(gpu.infer(build["model"], x | {"gain": -1})).tolist() == [[9, 18], [7, 16]]


def test_a_staged_version_is_promoted_under_load(gpu):
    name = gpu.deploy(models.scale(2))["model"]
    with Load(gpu, name) as load:
        gpu.deploy(models.scale(3), name=name, stage="true")
        gpu.http.post(f"/models/{name}/versions/2/promote").raise_for_status()
        load.wait_for_answers(version=2)
    assert (load.failures, load.wrong) == ({}, [])


def test_auto_serves_the_precision_that_it_chose_and_times_each_batch_size(gpu, tmp_path):
    products = " ".join(f"h{n + 1} = MatMul(h{n}, w)" for n in range(16))
    graph = f"(float[n, 4] x) => (float[n, 2048] h16) {{ h0 = MatMul(x, first) {products} }}"
    weights = {"first": normal(4, 2048), "w": normal(2048, 2048) / np.float32(2048**0.5)}
    path, x = save_graph(tmp_path, graph, **weights), {"x": normal(3, 4)}
    build = gpu.deploy(path, precision="auto")
    print(build["precisions"], build["speed"])
    own, fp16, _ = build["precisions"]
    assert [row["precision"] for row in (own, fp16) if row["chosen"]] == [build["precision"]]
    assert all(row["timings"] for row in (own, fp16))
    assert {1, 2, 8, 32} <= {timing["batch_size"] for timing in build["speed"]["timings"]}
    assert relative_error(gpu.infer_arrays(build["model"], x)[0], Reference(path)(x)) < 0.02
