"""Models whose library does more than take the mean of their states, judged by their own graphs."""

import json
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest

from enginesmith.builder.job import RecheckSource
from tests.support import entities, text
from tests.support.builds import finding, needs_rtx, normal
from tests.support.models import graph
from tests.support.service import output, refusal
from tests.tasks.text.test_build import build

TEXTS = ["a cat", "the big dog ran on the road", "good"]
IDS, MASK = "int64[N, L] input_ids", "int64[N, L] attention_mask"
STATES = "float[N, L, 8] last_hidden_state"
MATRIX = normal(8, 8)
PLACES = normal(34, 8) * (np.arange(34) != 1)[:, None].astype(np.float32)


def model_of(inputs, outputs, nodes, **weights):
    """Its nodes may use each token's `embedded` vector, and the matrix `dense`."""
    model = graph(f"""g ({inputs}) => ({outputs})
        <int64 first = {{0}}, int64 final = {{-1}}, int64[1] one = {{1}}, int64[1] two = {{2}}> {{
        embedded = Gather(words, input_ids) {nodes} }}""")
    weights = {"words": text.WEIGHTS["words"], "dense": MATRIX} | weights
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in weights.items())
    return model


# Each state depends on the whole row, padding included.
MIXED = """mean = ReduceMean <axes = [1]> (embedded) sum = Add(embedded, mean)
    last_hidden_state = Tanh(sum)"""
CLIP = model_of(
    IDS,
    f"{STATES}, float[N, 8] text_embeds",
    f"""{MIXED} top = ReduceMax <axes = [1], keepdims = 0> (last_hidden_state)
    text_embeds = MatMul(top, dense)""",
)
SIGLIP = model_of(
    IDS,
    f"{STATES}, float[N, 8] pooler_output",
    f"""{MIXED} end = Gather <axis = 1> (last_hidden_state, final)
    pooler_output = MatMul(end, dense)""",
)
BERT = model_of(
    IDS,
    f"{STATES}, float[N, 8] pooler_output",
    f"{MIXED} cls = Gather <axis = 1> (last_hidden_state, first) pooler_output = Tanh(cls)",
)
# It pools by the same values of its mask that its layers use.
DENSE = model_of(
    f"{IDS}, {MASK}",
    "float[N, L, 8] token_embeddings, float[N, 8] sentence_embedding",
    """flat = Cast <to = 1> (attention_mask) kept = Unsqueeze(flat, two)
    shown = Mul(embedded, kept) context = ReduceSum(shown, one)
    token_embeddings = Add(embedded, context)
    counted = Mul(token_embeddings, kept) total = ReduceSum <keepdims = 0> (counted, one)
    sentence_embedding = MatMul(total, dense)""",
)
DECODER = model_of(
    f"{IDS}, int64[N, T] attention_mask, float[N, 1, P, 8] past",
    f"{STATES}, float[N, 1, T, 8] present",
    """new = Unsqueeze(embedded, one) present = Concat <axis = 2> (past, new)
    sizes = Shape(past) before = Gather(sizes, two) offset = Cast <to = 1> (before)
    keys = Squeeze(present, one) flat = Cast <to = 1> (attention_mask) kept = Unsqueeze(flat, two)
    shown = Mul(keys, kept) context = ReduceSum(shown, one) moved = Add(context, offset)
    last_hidden_state = Add(embedded, moved)""",
)
ENDLESS = model_of(f"{IDS}, {MASK}", STATES, "last_hidden_state = Tanh(embedded)")


def roberta(places=PLACES):
    nodes = "placed = Gather(places, position_ids) last_hidden_state = Mul(embedded, placed)"
    return model_of(f"{IDS}, int64[N, L] position_ids", STATES, nodes, places=places)


def run(model, name, ids, **more):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    ids = np.array([ids])
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids)} | more
    return session.run([name], {one.name: feeds[one.name] for one in session.get_inputs()})[0][0]


def deploy(service, model, **fields):
    return service.deploy(model, files=[text.tokenizer_part()], **{"task": "embed"} | fields)


def embed(service, built, texts=TEXTS, **options):
    return output(service.infer(built["model"], {"text": texts}, **options), "embedding")


def close(actual, right):
    np.testing.assert_allclose(actual, right, atol=2e-5)


def positioned(ids):
    positions = np.arange(len(ids))[None] + 2
    return run(roberta(), "last_hidden_state", ids, position_ids=positions).mean(0)


def uncached(ids):
    return run(DECODER, "last_hidden_state", ids, past=np.zeros((1, 1, 0, 8), np.float32))[-1]


@pytest.mark.parametrize(
    ("model", "fields", "vector", "length"),
    [
        (CLIP, {}, lambda ids: run(CLIP, "text_embeds", ids), 512),
        (SIGLIP, {}, lambda ids: run(SIGLIP, "pooler_output", [*ids, *[0] * 20][:20]), 20),
        (BERT, {}, lambda ids: run(BERT, "last_hidden_state", ids).mean(0), 512),
        (roberta(), {}, positioned, 32),
        (DECODER, {"pooling": "last"}, uncached, 512),
    ],
    ids=["projection", "fixed padding", "pooler", "positions", "cache"],
)
def test_the_vectors_are_the_models_own(service, model, fields, vector, length):
    built, texts = deploy(service, model, **fields), [*TEXTS, "the cat sat " * 15]
    right = [vector(text.encoding(one, length).ids) for one in texts]
    close(embed(service, built, texts), text.unit(np.array(right)))


def test_a_prompt_is_applied_on_every_protocol(service):
    prompts = json.dumps({"query": "good pet ", "document": ""})
    fields = {"prompts": prompts, "default_prompt": "query", "truncate_dim": 5}
    name = (built := deploy(service, text.encoder(), **fields))["model"]
    asking, plain = (text.means([start + one for one in TEXTS]) for start in ("good pet ", ""))
    # sentence-transformers cuts a vector after it has normalised it.
    close(embed(service, built), text.unit(asking)[:, :5])
    right = text.unit(plain)[:, :5]
    close(embed(service, built, prompt_name="document"), right)
    for field in ("prompt_name", "input_type"):
        body = {"model": name, "input": TEXTS, field: "document"}
        data = service.http.post("/v1/embeddings", json=body).json()["data"]
        close([one["embedding"] for one in data], right)
    body = {"inputs": TEXTS, "prompt_name": "document"}
    close(service.http.post(f"/tei/{name}/embed", json=body).json(), text.unit(right))
    sent = {"name": "text", "datatype": "BYTES", "shape": [3], "data": TEXTS}
    body = {"inputs": [sent], "parameters": {"prompt_name": "document"}}
    (given,) = service.http.post(f"/v2/models/{name}/infer", json=body).json()["outputs"]
    close(given["data"], right.ravel())
    unknown = service.infer(name, {"text": TEXTS}, prompt_name="passage")
    assert "'query', 'document'" in refusal(unknown, 422, "unknown_prompt")


@pytest.mark.parametrize(
    ("fields", "pool"),
    [
        (
            {},
            lambda states: states.sum(0) @ MATRIX,
        ),
        ({"text_output": "token_embeddings", "pooling": "cls"}, lambda states: states[0]),
    ],
    ids=["the graph's pooling", "ours"],
)
def test_a_prompt_is_read_and_not_pooled(service, fields, pool):
    prompts = {"prompts": '{"query": "good pet "}', "include_prompt": False}
    built = deploy(service, DENSE, **prompts, **fields)
    for name, start, skipped in (("query", "good pet ", 3), (None, "", 0)):
        rows = [text.encoding(start + one).ids for one in TEXTS]
        right = [pool(run(DENSE, "token_embeddings", ids)[skipped:]) for ids in rows]
        close(embed(service, built, prompt_name=name), text.unit(np.array(right)))


def test_each_of_several_labels_has_its_own_score(service):
    name = deploy(service, text.encoder(3), task="classify", activation="sigmoid")["model"]
    classes = service.http.post(f"/tei/{name}/predict", json={"inputs": "a cat"}).json()
    right = 1 / (1 + np.exp(-text.logits(["a cat"], 3)[0]))
    close([one["score"] for one in classes], np.sort(right)[::-1])


def test_the_stated_pad_id_fills_a_fixed_length(service):
    model = model_of("int64[N, 9] input_ids", "float[N, 9, 8] last_hidden_state", MIXED)
    built = deploy(service, model, pad_length=9, pad_id=3)
    rows = [[*text.encoding(one).ids, *[3] * 9][:9] for one in TEXTS]
    right = [run(model, "last_hidden_state", ids).mean(0) for ids in rows]
    close(embed(service, built), text.unit(np.array(right)))


def test_a_long_text_is_read_to_the_stated_length(service):
    long = "cat " * 600 + "dog " * 900
    right = run(ENDLESS, "last_hidden_state", text.encoding(long, 1024).ids).mean(0)
    close(embed(service, deploy(service, ENDLESS, max_length=1024), [long])[0], text.unit(right))


@needs_rtx
def test_tensorrt_gets_a_profile_for_long_texts_and_needs_no_cache(tmp_path):
    result = build(tmp_path, DECODER, backend="tensorrt", max_length="2048")
    assert result.error is None
    ends = {one.name: one.inputs["input_ids"].max for one in result.signature.stated_profiles()}
    assert ends == {"default": (32, 512), "long": (4, 2048)}
    assert result.signature.task["max_length"] == 2048


@needs_rtx
def test_an_input_that_is_never_read_takes_long_texts_too(tmp_path):
    result = build(tmp_path, ENDLESS, backend="tensorrt", max_length="2048")
    assert max(one.inputs["attention_mask"].max[1] for one in result.signature.profiles) == 2048


UNPADDED = text.tokenizer().to_str().encode()
PADS_WITH_ONE = text.tokenizer(["[UNK]", "<pad>", *text.VOCABULARY[2:]]).to_str().encode()
NAMES_NO_PAD = text.tokenizer(["x", *text.VOCABULARY[1:]]).to_str().encode()


@pytest.mark.parametrize(
    ("model", "options", "code", "choice"),
    [
        (DENSE, {"pooling": "mean"}, "task_mismatch", "text_output=token_embeddings"),
        (SIGLIP, {"tokenizer": UNPADDED}, "task_unclear", "pad_length=64"),
        (roberta(normal(34, 8)), {"tokenizer": PADS_WITH_ONE}, "task_unclear", "first_position=2"),
        (SIGLIP, {"tokenizer": NAMES_NO_PAD, "pad_length": "16"}, "task_unclear", "pad_id="),
        (entities.tagger(), {"task": "classify"}, "task_mismatch", "task=entities"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_known_is_refused_with_the_choice(tmp_path, model, options, code, choice):
    assert choice in str(finding(build(tmp_path, model, **options), code).fix)


def test_labels_of_tokens_never_name_a_texts_classes(service):
    files = [text.tokenizer_part(), ("labels", ("labels.txt", "O\nB-PER\nI-PER"))]
    reply = service.upload(text.encoder(3), files=files, task="classify", wait=True)
    assert "upload it with task=entities" in reply.text


@pytest.mark.parametrize(
    ("model", "old_reading", "offered"),
    [
        (SIGLIP, {"pooling": "mean"}, [{"text_output": "pooler_output"}, {"pad_length": "20"}]),
        (roberta(), {"first_position": "0"}, [{"first_position": "2"}]),
        (BERT, {}, []),
    ],
    ids=["padding", "positions", "right"],
)
def test_an_older_reading_is_repeated_and_warned_of(tmp_path, model, old_reading, offered):
    built = build(tmp_path, model, **old_reading)
    task = built.signature.task | {"source": None}
    old = replace(built.signature, task=task, reading_revision=0, reading_checked=0)
    repeat = build(tmp_path, model, earlier={"repeated": old})
    assert repeat.signature.task == built.signature.task
    rechecked = build(tmp_path, model, earlier={"recheck": RecheckSource(old, repeat.recipe)})
    assert [one.fix.rebuild_options() for one in rechecked.findings] == offered
    assert repeat.signature.reading_checked < rechecked.signature.reading_checked
