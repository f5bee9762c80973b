"""Text over HTTP, through the unchanged clients of OpenAI and of Text Embeddings Inference."""

import json
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import numpy as np
import openai
import pytest

from enginesmith.system.settings import Settings
from tests.support import text
from tests.support.models import scale
from tests.support.service import output, refusal

TEXTS = ["a cat", "The big dog ran on the road", "", "🐈 cats?", "猫"]
QUERY, LONG = "a good pet", "the cat sat " * 40
LABELS = ["bad", "good", "<b>"]


def close(actual, right):
    np.testing.assert_allclose(actual, right, atol=2e-5)


def sigmoid(logits):
    return 1 / (1 + np.exp(-logits))


def deploy(service, model, *files, **fields):
    return service.deploy(model, files=[text.tokenizer_part(), *files], **fields)["model"]


@pytest.fixture(scope="module")
def embedder(shared_service):
    return deploy(shared_service, text.encoder(), task="embed", refit=True)


@pytest.fixture(scope="module")
def reranker(shared_service):
    """Of one fixed length, as many exports for phones are."""
    return deploy(shared_service, text.encoder(1, "batch, 24"), task="rerank")


@pytest.fixture(scope="module")
def classifier(shared_service):
    labels = ("labels", ("labels.txt", "\n".join(LABELS)))
    return deploy(shared_service, text.encoder(3), labels, task="classify", max_length=16)


@pytest.fixture
def client(service):
    with openai.OpenAI(base_url=f"{service.url}/v1", api_key="none", max_retries=0) as made:
        yield made


def vectors_of(reply):
    assert [item.index for item in reply.data] == list(range(len(reply.data)))
    return [item.embedding for item in reply.data]


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float", "user": "u"}])
def test_openai_gets_the_vectors_and_their_usage(client, embedder, options):
    reply = client.embeddings.create(model=embedder, input=[*TEXTS, LONG], **options)
    close(vectors_of(reply), text.unit(text.means([*TEXTS, LONG])))
    tokens = sum(len(text.encoding(one)) for one in [*TEXTS, LONG])
    assert (reply.model, reply.usage.prompt_tokens) == (embedder, tokens)


def test_openai_sends_one_text_or_token_lists_and_gets_fewer_dimensions(client, embedder):
    ids, right = [text.encoding(one).ids for one in TEXTS], text.means(TEXTS)
    for given, count in ((TEXTS[0], 1), (ids[0], 1), (ids, len(ids))):
        reply = client.embeddings.create(model=f"{embedder}:1", input=given, dimensions=3)
        close(vectors_of(reply), text.unit(right[:count, :3]))


def test_openai_lists_the_models_that_take_text(client, service, embedder, reranker):
    plain = service.deploy(scale())["model"]
    listed = {model.id for model in client.models.list()}
    assert ({embedder, reranker} <= listed, plain in listed) == (True, False)
    assert client.models.retrieve(embedder).created > 1e9
    wrong = service.http.post(f"/tei/{plain}/embed", json={"inputs": "a"})
    assert "tokenizer=@" in refusal(wrong, 422, "wrong_task")


@pytest.mark.parametrize(
    ("changes", "status", "code", "cause"),
    [
        ({"model": "nobody"}, 404, "unknown_model", "no model 'nobody'"),
        ({"input": []}, 422, "empty_text", "no text"),
        ({"input": [[]]}, 422, "empty_text", "Text 0"),
        ({"input": ["a", [1]]}, 422, "invalid_request", "mixes"),
        ({"input": [2, 9906, 3]}, 422, "value_out_of_range", "0 to 22"),
        ({"input": [[6, 7]]}, 422, "foreign_token_ids", "check_embedding_ctx_length=False"),
        ({"extra_body": {"input_type": "query"}}, 422, "unknown_prompt", "It has none"),
        ({"dimensions": 9}, 422, "invalid_request", "have 8"),
        ({"extra_body": {"truncate": False}}, 422, "text_too_long", "Text 1 has more than 48"),
        ({"input": ["a"] * (Settings.max_texts + 1)}, 413, "too_many_texts", "MAX_TEXTS"),
        ({"input": "a" * Settings.max_text_bytes}, 413, "too_large", "MAX_TEXT_BYTES"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_openai_shows_the_cause(client, embedder, changes, status, code, cause):
    with pytest.raises(openai.APIStatusError) as raised:
        client.embeddings.create(**{"model": embedder, "input": ["a", LONG]} | changes)
    assert (raised.value.status_code, raised.value.code) == (status, code)
    assert cause in raised.value.body["message"]


@pytest.mark.parametrize("broken", [rb"\ud83d", b"\xff", rb"\udc08\ud83d"])
@pytest.mark.parametrize("padding", [0, 20_000])
def test_invalid_unicode_is_refused(service, embedder, broken, padding):
    value = b'["a %b%b"]' % (broken, b" " * padding)
    tei = service.http.post(f"/tei/{embedder}/embed", content=b'{"inputs": %b}' % value)
    body = b'{"model": "%b", "inputs": {"text": %b}}' % (embedder.encode(), value)
    for response in (tei, service.http.post("/infer", content=body)):
        assert "UTF-8" in refusal(response, 422, "invalid_json")


def test_requests_of_mixed_lengths_get_their_own_vectors(service, embedder):
    def check(seed):
        texts = text.sentences(700 if seed == 0 else seed, longest=60, seed=seed)
        response = service.http.post(f"/tei/{embedder}/embed", json={"inputs": texts})
        close(response.json(), text.unit(text.means(texts)))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(check, range(24)))
    assert service.http.get(f"/models/{embedder}/traffic").json()["refused"] == 0


def test_a_text_of_megabytes_is_cut_or_refused(service, embedder):
    def embed(long):
        return service.http.post(f"/tei/{embedder}/embed", json={"inputs": ["a cat", long]})

    start = "0f" * 5000
    right = text.unit(text.means(["a cat", start + "1,2,3," * 50]))
    close(embed(start + "1,2,3," * 690_000).json(), right)
    assert "Text 1 is too long to cut" in refusal(embed(" " * 4_000_000), 422, "text_too_long")


def test_hugging_faces_client_embeds_and_classifies(service, embedder, classifier):
    def client_of(name):
        return huggingface_hub.InferenceClient(f"{service.url}/tei/{name}", provider="hf-inference")

    # Of a flat list, it gives the first.
    best = client_of(classifier).text_classification("a cat")
    assert best.label == LABELS[text.logits(["a cat"], 3).argmax()]
    client = client_of(embedder)
    close(client.feature_extraction("a cat"), text.unit(text.means(["a cat"])))
    options = {"normalize": False, "truncate": True, "truncation_direction": "left"}
    close(client.feature_extraction(LONG, **options), text.means([LONG], direction="left"))
    assert client.get_endpoint_info()["model_type"] == {"embedding": {"pooling": "mean"}}
    assert client.health_check()
    with pytest.raises(Exception, match="more than 48 tokens"):
        client.feature_extraction(LONG, truncate=False)


def test_tei_predicts_for_a_text_a_pair_and_a_batch(service, classifier):
    def predict(inputs, **options):
        body = {"inputs": inputs, **options}
        return service.http.post(f"/tei/{classifier}/predict", json=body).json()

    def by_label(classes):
        assert classes == sorted(classes, key=lambda one: -one["score"])
        return [next(one["score"] for one in classes if one["label"] == n) for n in LABELS]

    logits = text.logits([LONG, (QUERY, "a cat")], 3, max_length=16)
    shares = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    close(by_label(predict(LONG)), shares[0])
    close(by_label(predict([QUERY, "a cat"], raw_scores=True)), logits[1])
    close([by_label(row) for row in predict([[LONG], [QUERY, "a cat"]])], shares)
    assert predict(["a", "b", "c"])["error_type"] == "Validation"
    info = service.http.get(f"/tei/{classifier}/info").json()
    assert info["model_type"]["classifier"]["label2id"] == {"bad": 0, "good": 1, "<b>": 2}
    assert info["max_input_length"] == 16


def test_documents_are_ranked_best_first(service, reranker):
    documents = [*TEXTS[:4], LONG]
    right = sigmoid(text.logits([(QUERY, one) for one in documents], 1, max_length=24)[:, 0])
    order = np.argsort(-right).tolist()
    body = {"model": reranker, "query": QUERY, "documents": documents, "top_n": 3}
    results = service.http.post("/v1/rerank", json=body).json()["results"]
    assert [one["index"] for one in results] == order[:3]
    close([one["relevance_score"] for one in results], right[order[:3]])
    body = {"query": QUERY, "texts": documents, "return_text": True}
    ranks = service.http.post(f"/tei/{reranker}/rerank", json=body).json()
    assert [(one["index"], one["text"]) for one in ranks] == [(n, documents[n]) for n in order]
    close([one["score"] for one in ranks], right[order])
    wrong = service.http.post(f"/tei/{reranker}/embed", json={"inputs": "a"})
    assert "/v1/rerank" in refusal(wrong, 422, "wrong_task")


def test_coheres_second_route_cuts_each_document(service, reranker):
    body = {"model": reranker, "query": QUERY, "documents": [LONG, "dog"], "max_tokens_per_doc": 2}
    results = service.http.post("/v2/rerank", json=body).json()["results"]
    right = sigmoid(text.logits([(QUERY, "the cat"), (QUERY, "dog")], 1)[:, 0])
    close([one["relevance_score"] for one in results], np.sort(right)[::-1])
    assert [one["index"] for one in results] == np.argsort(-right).tolist()


def test_tei_tokenizes_with_offsets_in_bytes(service, classifier):
    def tokenize(inputs, **options):
        body = {"inputs": inputs, **options}
        return service.http.post(f"/tei/{classifier}/tokenize", json=body)

    (tokens,) = tokenize("🐈 Cats").json()
    assert [list(token.values()) for token in tokens] == [
        [2, "[CLS]", True, None, None],
        [21, "🐈", False, 0, 4],
        [6, "Cat", False, 5, 8],
        [22, "s", False, 8, 9],
        [3, "[SEP]", True, None, None],
    ]
    assert list(map(len, tokenize([LONG, ""], add_special_tokens=False).json())) == [120, 0]
    refusal(tokenize("a " * 2**18), 413, "too_large")


def test_raw_scores_of_two_classes_keep_the_order(service):
    name, documents = deploy(service, text.encoder(2), task="rerank"), text.sentences(12)
    odds = np.diff(text.logits([(QUERY, one) for one in documents], 2))[:, 0]
    for raw, right in ((False, sigmoid(odds)), (True, odds)):
        body = {"query": QUERY, "texts": documents, "raw_scores": raw}
        ranks = service.http.post(f"/tei/{name}/rerank", json=body).json()
        close([one["score"] for one in ranks], np.sort(right)[::-1])
        assert [one["index"] for one in ranks] == np.argsort(-odds).tolist()


def test_infer_takes_text_or_tokens(service, embedder, classifier, reranker):
    texts = [LONG, *TEXTS]
    reply = service.infer(embedder, {"text": texts})
    assert list(reply.json()["outputs"]) == ["embedding"]
    close(output(reply, "embedding"), text.unit(text.means(texts)))
    ids = np.array([text.encoding("a cat").ids])
    tokens = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    close(output(service.infer(embedder, tokens), "embedding"), text.unit(text.means(["a cat"])))
    reply = service.infer(classifier, {"text": texts}, top_k=1).json()["outputs"]["logits"]
    best = text.logits(texts, 3, max_length=16).argmax(1)
    assert [row[0]["label"] for row in reply["classes"]] == [LABELS[n] for n in best]
    refusal(service.infer(embedder, {"text": LONG}, truncate=False), 422, "text_too_long")
    refusal(service.infer(embedder, {"text": [1]}), 422, "invalid_request")
    refusal(service.infer(embedder, {"text": "a", **tokens}), 422, "unknown_input")
    assert "pairs" in refusal(service.infer(reranker, {"text": ["a"]}), 422)


@pytest.mark.parametrize(
    ("files", "fields", "code", "cause"),
    [
        ([], {"task": "embed"}, "invalid_option", "tokenizer.json"),
        ([text.tokenizer_part()], {}, "invalid_option", "embed, rerank, classify"),
        ([text.tokenizer_part(b"[PAD]\n")], {"task": "embed"}, "invalid_tokenizer", "vocab.txt"),
    ],
)
def test_an_upload_needs_both_a_task_and_a_sound_tokenizer(service, files, fields, code, cause):
    response = service.upload(text.encoder(), files=files, **fields)
    assert cause in refusal(response, 422, code)
    assert "build" not in response.json()


def test_a_rebuild_and_a_refit_keep_the_tokenizer(service, embedder):
    """Last, as it changes the model."""

    def embed(version):
        body = json.dumps({"model": f"{embedder}:{version}", "input": "a cat"})
        return service.http.post("/v1/embeddings", content=body).json()["data"][0]["embedding"]

    changes = {"pooling": "cls", "normalize": False}
    route = f"/models/{embedder}/versions/1/builds?wait=true"
    assert service.http.post(route, json=changes).json()["build"]["text"]["pooling"] == "cls"
    service.deploy(text.encoder(), path=f"/models/{embedder}/refit")
    close([embed(1), embed(2)], [text.states(text.encoding("a cat").ids)[0]] * 2)


def test_a_wrong_route_is_the_clients_error_in_each_form(service):
    assert service.http.get("/v1/embeddings").json()["error"]["type"] == "invalid_request_error"
    assert service.http.get("/tei/any/unheard").json()["error_type"] == "Validation"
