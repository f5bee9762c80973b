"""Settings from a model's own files, in a folder or on a hub of this test's own."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import onnx
import pytest

from enginesmith.cli.exits import Failure
from enginesmith.cli.flags import BuildFlags
from enginesmith.cli.published import open_source
from enginesmith.cli.published.files import can_export, in_folder
from enginesmith.options.parsing import parse_options
from enginesmith.tasks.text.tokenizer import Tokenizer
from tests.cli.test_commands import run_on
from tests.support import detectors, text
from tests.support.models import graph
from tests.support.service import unique_name

COMMIT = "c0" * 20


def modules(*kinds):
    return [{"path": f"{n}_{kind}", "type": f"st.models.{kind}"} for n, kind in enumerate(kinds)]


EMBEDDER = {
    "onnx/model.onnx": text.encoder(),
    "onnx/model_quantized.onnx": b"",
    "tokenizer.json": text.tokenizer_json(),
    "config.json": {"architectures": ["BertModel"], "max_position_embeddings": 48},
    "modules.json": modules("Transformer", "Pooling", "Normalize"),
    "1_Pooling/config.json": {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False},
    "sentence_bert_config.json": b'\xef\xbb\xbf{"max_seq_length": 32}\r\n',
    "tokenizer_config.json": {"model_max_length": 10**30},
}


def named(architecture, **config):
    return {"config.json": {"architectures": [architecture], **config}}


def scorer(*labels):
    config = {
        "architectures": ["BertForSequenceClassification"],
        "id2label": dict(enumerate(labels)),
    }
    files = {"config.json": config, "tokenizer.json": text.tokenizer_json()}
    return files | {"model.onnx": text.encoder(len(labels))}


def write(folder, files):
    for name, content in files.items():
        if content is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, onnx.ModelProto):
                content = content.SerializeToString()
            is_raw = isinstance(content, bytes)
            (folder / name).write_bytes(content if is_raw else json.dumps(content).encode())
    return folder


def chosen(folder, files, onnx="", **flags):
    with open_source(str(write(folder, files)), onnx, BuildFlags(**flags)) as source:
        fields = source.build.form_fields()
        parse_options(fields)
        labels = source.build.labels and source.build.labels.read_text().split("\n")
        return fields | ({"labels": labels} if labels else {})


@pytest.mark.parametrize(
    ("changes", "flags", "differences"),
    [
        ({}, {}, {}),
        ({}, {"pooling": "last", "max_length": "9"}, {"pooling": "last", "max_length": "9"}),
        ({"1_Pooling/config.json": {"pooling_mode": "lasttoken"}}, {}, {"pooling": "last"}),
        ({"modules.json": modules("Transformer", "Pooling")}, {}, {"normalize": "false"}),
        ({"sentence_bert_config.json": None}, {}, {"max_length": "48"}),
        ({"onnx/model.onnx": text.encoder(shape="batch, 16")}, {}, {"max_length": None}),
        ({}, {"dims": "length=1:8:20"}, {"dims": "length=1:8:20", "max_length": None}),
    ],
)
def test_an_embedders_settings(tmp_path, changes, flags, differences):
    usual = {"task": "embed", "pooling": "cls", "normalize": "true", "max_length": "32"}
    right = {name: value for name, value in (usual | differences).items() if value}
    assert chosen(tmp_path, EMBEDDER | changes, **flags) == right


@pytest.mark.parametrize("lowers", [False, True])
@pytest.mark.parametrize("normalizer", [None, {"type": "NFC"}])
def test_text_is_lowered_where_sentence_transformers_does_so(tmp_path, lowers, normalizer):
    cased = json.loads(text.tokenizer_json()) | {"normalizer": normalizer}
    changes = {"tokenizer.json": cased, "sentence_bert_config.json": {"do_lower_case": lowers}}
    with open_source(str(write(tmp_path, EMBEDDER | changes)), "", BuildFlags()) as source:
        (row,) = Tokenizer(source.build.tokenizer).encode(["a CAT"], 9, None)
    assert row.ids == text.encoding("a cat" if lowers else "a unknown").ids


PROMPTS = {"prompts": {"query": "ask: "}, "default_prompt_name": "query"}


SENTENCE = "config_sentence_transformers.json"
SCORER = "BertForSequenceClassification"
POSITIONED = graph("""g (int64[N, L] input_ids, int64[N, L] position_ids)
    => (float[N, L] last_hidden_state) { last_hidden_state = Cast <to = 1> (input_ids) }""")
BARE = {"model.onnx": text.encoder(), "tokenizer.json": text.tokenizer_json()}


@pytest.mark.parametrize(
    ("files", "right"),
    [
        (
            EMBEDDER | {"config.json": {}, "sentence_bert_config.json": {"max_seq_length": 8192}},
            {"max_length": "8192"},
        ),
        (
            EMBEDDER
            | {SENTENCE: PROMPTS | {"truncate_dim": 4}}
            | {"1_Pooling/config.json": {"pooling_mode": "mean", "include_prompt": False}},
            {"prompts": '{"query": "ask: "}', "default_prompt": "query"}
            | {"include_prompt": "false", "truncate_dim": "4"},
        ),
        (
            scorer("a", "b") | named(SCORER, problem_type="multi_label_classification"),
            {"task": "classify", "activation": "sigmoid"},
        ),
        (
            scorer("a") | named(SCORER, problem_type="regression", num_labels=1),
            {"task": "classify", "activation": "none"},
        ),
        (
            scorer("a") | {SENTENCE: {"activation_fn": "torch.nn.modules.linear.Identity"}},
            {"task": "rerank", "activation": "none"},
        ),
        (
            BARE
            | {"model.onnx": POSITIONED}
            | named("M", model_type="mpnet", pad_token_id=1, max_position_embeddings=514),
            {"first_position": "2", "max_length": "512"},
        ),
        (
            BARE
            | {"tokenizer.json": text.tokenizer().to_str().encode()}
            | named("GPT2Model", pad_token_id=3)
            | {"tokenizer_config.json": {"truncation_side": "left"}},
            {"pad_id": "3", "truncation_side": "left"},
        ),
        (BARE | named("SiglipTextModel", model_type="siglip_text_model"), {"pad_length": "64"}),
        (scorer("O", "B-X") | named("BertForTokenClassification"), {"task": "entities"}),
    ],
    ids=lambda value: "" if "tokenizer.json" in value else ",".join(value),
)
def test_what_the_models_own_library_does_is_read(tmp_path, files, right):
    assert chosen(tmp_path, files).items() >= right.items()


def test_only_the_last_module_decides_on_unit_vectors(tmp_path):
    twice = modules("Transformer", "Pooling", "Normalize", "Dense", "Normalize")
    fields = chosen(tmp_path, EMBEDDER | {"modules.json": twice}, text_output="last_hidden_state")
    assert fields["normalize"] == "true"


def test_a_model_that_fits_no_task_says_so(tmp_path, capsys):
    encoder = BARE | named("T5ForConditionalGeneration", is_encoder_decoder=True)
    assert chosen(tmp_path / "t5", encoder) == {}
    assert "none fits" in capsys.readouterr().err
    assert chosen(tmp_path / "t5", encoder, task="embed") == {"task": "embed"}
    assert chosen(tmp_path, EMBEDDER, task="None") == {"task": "None"}
    assert parse_options({"task": "None"}).task is None


@pytest.mark.parametrize(
    ("files", "flags", "cause"),
    [
        (
            EMBEDDER | {"modules.json": modules("Transformer", "Pooling", "Dense")},
            {"pooling": "mean"},
            "module Dense",
        ),
        (
            scorer("a", "b") | named("BertForTokenClassification"),
            {"task": "classify"},
            "--task entities",
        ),
        (scorer("a") | {SENTENCE: {"activation_fn": "torch.nn.Tanh"}}, {}, "--activation none"),
    ],
    ids=["dense", "entities", "activation"],
)
def test_no_flag_leads_to_wrong_answers(tmp_path, files, flags, cause):
    with pytest.raises(Failure, match=cause):
        chosen(tmp_path, files, **flags)


def test_one_class_reranks_and_more_classify(tmp_path):
    assert chosen(tmp_path / "a", scorer("LABEL_0")) == {"task": "rerank"}
    labels = ["sad", "very glad"]
    assert chosen(tmp_path, scorer("sad", "very\nglad")) == {"task": "classify", "labels": labels}


@pytest.mark.parametrize(
    ("family", "boxes"), [("Yolos", "detr"), ("RTDetr", "detr_sigmoid"), ("Unknown", None)]
)
def test_a_detectors_class_tells_its_layout(tmp_path, family, boxes):
    found = chosen(tmp_path, named(f"{family}ForObjectDetection") | {"a.onnx": detectors.detr()})
    assert (found["task"], found.get("boxes")) == ("detect", boxes)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"onnx/model.onnx": None, "onnx/model_quantized.onnx": None}, "has no ONNX file"),
        ({"onnx/model.onnx": None, "b.onnx": b""}, "--onnx: b.onnx, onnx/model_quantized.onnx"),
        ({"onnx/model.onnx": b"version https://git-lfs.github.com/spec/v1\n"}, "git lfs pull"),
        ({"tokenizer.json": None}, "save_pretrained"),
        ({"modules.json": modules("Transformer", "Pooling", "Dense")}, "module Dense"),
        ({"1_Pooling/config.json": {"pooling_mode_max_tokens": True}}, "pools by max_tokens"),
        ({"config.json": b"{"}, "config.json of"),
        ({"config.json": [1]}, "unusual form"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_served_is_explained(tmp_path, changes, cause):
    with pytest.raises(Failure) as raised:
        chosen(tmp_path, EMBEDDER | changes)
    assert cause in str(raised.value)


@pytest.fixture
def hub(tmp_path):
    """Serves EMBEDDER as team/tiny, with its weights in a file apart. Gives a way to run on it."""
    root, asked = write(tmp_path / "repository", EMBEDDER | {"model.safetensors": b"0"}), []
    apart = {"save_as_external_data": True, "location": "weights", "size_threshold": 100}
    onnx.save(text.encoder(), root / "onnx" / "model.onnx", **apart)
    names = [{"rfilename": str(p.relative_to(root))} for p in root.rglob("*") if p.is_file()]
    listing = json.dumps({"id": "team/tiny", "sha": COMMIT, "siblings": names}).encode()

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            file = self.path.partition(f"/team/tiny/resolve/{COMMIT}/")[2]
            content = (root / file).read_bytes() if file else listing
            asked.append(file)
            is_known = "/team/tiny" in self.path
            self.send_response(200 if is_known else 404)
            self.send_header("X-Error-Code", "" if is_known else "RepoNotFound")
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", len(content))
            self.end_headers()
            self.wfile.write(content if self.command == "GET" else b"")

        do_HEAD = do_GET

    def run(*arguments):
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "no_proxy": "*"}
        environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")} | settings
        environment["HF_HOME"] = str(tmp_path / "cache")
        command = [sys.executable, "-m", "enginesmith", *arguments, "--json"]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.stdout, done.stderr
        return done, json.loads(done.stdout), asked

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield run
        server.shutdown()


@pytest.mark.parametrize(
    ("argument", "reference"),
    [
        (" HF: team/tiny@refs/pr/1 ", "team/tiny@refs/pr/1"),
        ("hf://team/tiny/", "team/tiny"),
        ("hf:https://hf.co/team/tiny", "team/tiny"),
        ("https://huggingface.co/team/tiny/tree/main", "team/tiny@main"),
        ("huggingface.co/team/tiny?library=onnx#usage", "team/tiny"),
        ("https://www.huggingface.co/team/tiny/tree/refs%2Fpr%2F1/onnx/", "team/tiny@refs/pr/1"),
    ],
)
def test_a_repository_is_named_as_people_paste_it(tmp_path, monkeypatch, argument, reference):
    repositories = {reference: in_folder(write(tmp_path / "tiny", EMBEDDER))}
    monkeypatch.setattr("enginesmith.cli.published.files.on_hub", repositories.__getitem__)
    with open_source(argument, "", BuildFlags()) as source:
        assert source.name == "tiny"


@pytest.mark.parametrize(
    ("page", "onnx", "graph_path"),
    [
        ("blob/main/small/a.onnx", "", "small/a.onnx"),
        ("resolve/main/small/a.onnx?download=true", "", "small/a.onnx"),
        ("tree/main/small", "", "small/a.onnx"),
        ("tree/main/onnx", "", "onnx/model.onnx"),
        ("tree/main/onnx", "a.onnx", "small/a.onnx"),
    ],
)
def test_an_address_chooses_its_file(tmp_path, monkeypatch, page, onnx, graph_path):
    files = in_folder(write(tmp_path, EMBEDDER | {"small/a.onnx": text.encoder()}))
    monkeypatch.setattr("enginesmith.cli.published.files.on_hub", {"team/tiny@main": files}.get)
    with open_source(f"https://huggingface.co/team/tiny/{page}", onnx, BuildFlags()) as source:
        assert source.model == tmp_path / graph_path


def test_a_repository_is_uploaded_and_compares_texts(hub, service, tmp_path):
    name = unique_name()
    done, reply, asked = hub("upload", "hf:team/tiny", "--name", name, "--url", service.url)
    assert done.returncode == 0, done.stderr
    assert "pooling cls 1_Pooling/config.json" in " ".join(done.stderr.split())
    assert "onnx/model_quantized.onnx" not in asked
    assert can_export() or "model.safetensors" not in asked
    assert reply["build"]["text"]["max_length"] == 32

    texts = ["a cat", "@ the dog = big", "", "a car"]
    (tmp_path / "more.txt").write_bytes(b"\xef\xbb\xbf\r\na car\r\n")
    arguments = ("infer", name, *texts[:2], tmp_path / "more.txt")
    vectors = text.unit(np.array([text.states(text.encoding(one).ids)[0] for one in texts]))
    rows = [line.split() for line in run_on(service.url, *arguments).stdout.splitlines()[2:]]
    shown = [[float(cell) for cell in row[1:5]] for row in rows]
    np.testing.assert_allclose(shown, vectors @ vectors.T, atol=1e-3)
    answer = run_on(service.url, "infer", name, f"text={json.dumps(texts)}", "--json")
    np.testing.assert_allclose(answer["outputs"]["embedding"]["data"], vectors, atol=1e-5)
    chosen_output = run_on(service.url, "infer", name, "a cat", "--outputs", "embedding_norm")
    assert chosen_output.stdout.startswith("embedding_norm")


def test_check_reads_a_repository_too(hub):
    done, report, _ = hub("check", "hf:team/tiny", "--backend", "onnxruntime")
    assert report["error"] is None
    assert report["text"]["pooling"] == "cls"
    done, error, _ = hub("check", "hf:team/other")
    assert (done.returncode, error["code"]) == (4, "unknown_repository")


def test_a_folder_is_uploaded_and_ranks_or_classifies(service, tmp_path):
    folder, texts = write(tmp_path / unique_name(), scorer("sad", "glad")), ["a dog", "good cats"]
    run_on(service.url, "upload", folder)
    shown = run_on(service.url, "infer", folder.name, *texts, "--top-k", 1).stdout.splitlines()[1:]
    powers = np.exp(text.logits(texts, 2))
    for line, shares in zip(shown, powers / powers.sum(1, keepdims=True), strict=True):
        assert line.split()[-2:] == [f"{shares.max():.4g}", ["sad", "glad"][shares.argmax()]]

    run_on(service.url, "upload", folder, "--task", "rerank")
    assert "--query" in run_on(service.url, "infer", folder.name, *texts, status=2).stderr
    shown = run_on(service.url, "infer", folder.name, *texts, "--query", "a pet").stdout
    margins = np.diff(text.logits([("a pet", one) for one in texts], 2))[:, 0]
    order = [int(line.split()[0]) for line in shown.splitlines()[1:]]
    assert order == np.argsort(-margins).tolist()
    assert [line.split(maxsplit=2)[2].strip() for line in shown.splitlines()[1:]] == [
        texts[n] for n in order
    ]
