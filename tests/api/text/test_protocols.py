"""Text gets the same answers on /infer, /v2 and gRPC."""

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

from tests.support import text
from tests.support.models import scale
from tests.support.operations import NO_GPU
from tests.support.service import GRPC_DIRECT, Service, output, refusal

TEXTS = ["a cat", "The big dog ran on the road", "", "🐈 cats?"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    with Service(folder, "--grpc-port", "0", environment=NO_GPU) as running:
        files = [text.tokenizer_part()]
        running.deploy(text.encoder(), files=files, task="embed", name="embedder")
        running.deploy(text.encoder(1), files=files, task="rerank", name="reranker")
        running.deploy(scale(2), name="double")
        yield running
        assert "Traceback" not in running.log


@pytest.fixture(params=["binary", "json", "grpc"])
def ask(request, server):
    def send(model, strings, output="embedding", **parameters):
        strings = np.array(strings, object)
        triton = tritonclient.grpc if request.param == "grpc" else tritonclient.http
        sent = triton.InferInput("text", list(strings.shape), "BYTES")
        if request.param == "grpc":
            client = triton.InferenceServerClient(server.grpc, channel_args=GRPC_DIRECT)
            sent.set_data_from_numpy(strings)
        else:
            client = triton.InferenceServerClient(f"127.0.0.1:{server.port}")
            sent.set_data_from_numpy(strings, binary_data=request.param == "binary")
        with client:
            return client.infer(model, [sent], parameters=parameters).as_numpy(output)

    return send


def close(actual, right):
    np.testing.assert_allclose(actual, right, atol=2e-5)


def test_texts_are_embedded(ask):
    close(ask("embedder", TEXTS), text.unit(text.means(TEXTS)))
    close(ask("embedder", [[one] for one in TEXTS]), text.unit(text.means(TEXTS)))


def test_pairs_are_scored(ask):
    pairs = [("a pet", "the cat sat"), ("a pet", "a car")]
    close(ask("reranker", pairs, "logits"), text.logits(pairs, 1))


def test_the_parameters_of_text_hold(ask):
    close(ask("embedder", TEXTS, dimensions=3), text.unit(text.means(TEXTS)[:, :3]))
    close(ask("embedder", TEXTS, normalize=False), text.means(TEXTS))
    long = ["the cat sat " * 40 + "a dog"]
    from_left = text.unit(text.means(long, direction="left"))
    close(ask("embedder", long, truncation_direction="left"), from_left)
    with pytest.raises(InferenceServerException, match="more than 48 tokens"):
        ask("embedder", long, truncate=False)


def test_infer_takes_the_same_parameters(server):
    reply = server.infer("embedder", {"text": TEXTS}, dimensions=3, normalize=False)
    close(output(reply, "embedding"), text.means(TEXTS)[:, :3])


@pytest.mark.parametrize(
    ("model", "inputs", "parameter", "words"),
    [
        ("embedder", {"text": "a"}, {"threshold": 0.5}, "task=detect"),
        ("embedder", {"text": "a"}, {"dimensions": 9}, "have 8"),
        ("reranker", {"text": [["a", "a"]]}, {"dimensions": 1}, "task=embed"),
        ("double", {"x": [[1, 2, 3, 4]]}, {"dimensions": 1}, "has a tokenizer"),
    ],
)
def test_a_parameter_that_cannot_hold_is_refused(server, model, inputs, parameter, words):
    assert words in refusal(server.infer(model, inputs, **parameter), 422, "invalid_request")
