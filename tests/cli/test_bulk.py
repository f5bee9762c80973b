"""`infer` on more texts or pictures than one request takes."""

import json
import shutil
from itertools import count
from pathlib import Path

import httpx
import numpy as np
import pytest

from enginesmith.cli.bulk import sending
from enginesmith.cli.bulk.journal import Journal, State
from tests.cli.test_commands import run_on
from tests.support import text
from tests.support.models import graph
from tests.support.pictures import colour_classifier, labels_file, plain
from tests.support.service import unique_name

DISTINCT = ["", *text.sentences(96, longest=8)]
# More than the 2,048 of one request.
TEXTS = (DISTINCT * 22)[:2100]
VECTORS = np.tile(text.means(DISTINCT), (22, 1))[:2100]


def deploy_embedder(service, **fields):
    fields |= {"task": "embed", "pooling": "mean", "files": [text.tokenizer_part()]}
    return service.deploy(text.encoder(), **{"normalize": "false"} | fields)


@pytest.fixture(scope="module")
def embedder(shared_service):
    return deploy_embedder(shared_service, name=unique_name())


@pytest.fixture
def infer(service, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sending, "RETRY_WAITS", (0, 0))
    Path("texts.txt").write_text("\r\n".join(TEXTS), encoding="utf-8-sig")
    return lambda *words, **options: run_on(service.url, "infer", *words, **options)


@pytest.fixture
def faults(monkeypatch):
    """Takes functions of an inference's number and body, which may raise or give the reply."""
    added, numbers, send = [], count(), httpx.HTTPTransport.handle_request

    def handle(transport, request):
        if request.url.path == "/infer" and added:
            number, body = next(numbers), json.loads(request.read())
            if reply := added[-1](number, body):
                return reply
        return send(transport, request)

    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", handle)
    return added


def refused(status, code):
    return httpx.Response(status, json={"error": "Text 0 is refused.", "code": code})


def rows_of(content):
    return [json.loads(line) for line in content.splitlines()]


def vectors_in(path):
    if path.endswith(".npz"):
        with np.load(path) as saved:
            return saved["embedding"]
    return [row["outputs"]["embedding"] for row in rows_of(Path(path).read_text())]


def test_line_n_is_row_n(infer, embedder, tmp_path):
    name = embedder["model"]
    done = infer(name, "texts.txt", "-o", "out.npz")
    assert (done.stdout, done.stderr) == ("Saved out.npz.\n", "")
    with np.load("out.npz") as saved:
        assert list(saved) == ["embedding"]
        np.testing.assert_allclose(saved["embedding"], VECTORS, atol=1e-5)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.npz", "texts.txt"]

    rows = rows_of(infer(name, "texts.txt").stdout)
    assert [row["index"] for row in rows] == list(range(len(TEXTS)))
    np.testing.assert_allclose([row["outputs"]["embedding"] for row in rows], VECTORS, atol=1e-5)
    assert "-o rows.jsonl" in infer(name, "texts.txt", "--json", status=2)["error"]

    wrong = infer(name, "texts.txt", "-o", "no.npz", "--prompt-name", "none", "--json", status=2)
    assert wrong["code"] == "unknown_prompt"
    for output in ("no.csv", "no.json", "texts.txt"):
        assert "is neither" in infer(name, "texts.txt", "-o", output, status=2).stderr
    assert not list(tmp_path.glob("no.*"))


def test_passing_faults_are_retried_and_failed_rows_keep_their_place(infer, embedder, faults):
    bad, crashes = {0: "bad", 700: "bad", 2099: "bad"}, []
    Path("texts.txt").write_text(
        "\n".join(f"{bad[n]}!" if n in bad else one for n, one in enumerate(TEXTS))
    )

    def fault(number, body):
        texts = body["inputs"]["text"]
        if number == 1:
            raise httpx.ReadError("reset")
        if number == 2:
            return httpx.Response(502, text="Bad Gateway")
        if len(texts) > 200:
            return refused(504, "deadline_passed")
        return refused(422, "text_too_long") if "bad!" in texts else None

    faults.append(fault)
    done = infer(embedder["model"], "texts.txt", "-o", "out.npz", status=1)
    assert "Line 701 failed: The text is refused." in done.stderr
    right = VECTORS.copy()
    right[list(bad)] = np.nan
    with np.load("out.npz") as saved:
        np.testing.assert_allclose(saved["embedding"], right, atol=1e-5)
        assert saved["failed_rows"].tolist() == list(bad)
        assert saved["failed_errors"].tolist() == ["The text is refused."] * 3

    faults.append(lambda _, body: crashes.append(body) or refused(422, "inference_crashed"))
    reply = infer(embedder["model"], "a", "b", "-o", "out.jsonl", "--json", status=1)
    assert (reply["code"], reply["failed"], len(crashes)) == ("rows_failed", 2, 1)


def test_a_job_resumes_on_its_own_build_and_only_with_the_same_input(infer, service, faults):
    name = unique_name()
    first = deploy_embedder(service, name=name)
    Path("texts.txt").write_text(content := "\n".join([*TEXTS[:-1], "LAST"]))
    faults.append(lambda _, body: "LAST" in body["inputs"]["text"] and refused(503, "unavailable"))
    for output in ("out.npz", "out.jsonl"):
        assert "2,048 of 2,100 rows" in infer(name, "texts.txt", "-o", output, status=3).stderr
        assert not Path(output).exists()
    # As a job that is killed between two saves leaves them.
    for file in ("out.npz.unfinished/0.rows", "out.jsonl.unfinished/rows.jsonl"):
        Path(file).write_bytes(Path(file).read_bytes() + b"torn")
    shutil.copytree("out.npz.unfinished", "late.npz.unfinished")
    deploy_embedder(service, name=name, normalize="true")

    def refusal(*words, output="out.npz"):
        return infer(name, "texts.txt", "-o", output, "--json", *words, status=2)["error"]

    Path("texts.txt").write_text(f"a{content}")
    assert "the input has changed" in refusal()
    Path("texts.txt").write_text(content)
    assert "began with no outputs" in refusal("--outputs", "embedding")
    with Journal(Path("busy.npz").resolve(), State("", {}, ""), as_npz=True):
        assert "Another command" in refusal(output="busy.npz")

    sent = []
    faults.append(lambda _, body: sent.append((body["build"], len(body["inputs"]["text"]))))
    for output in ("out.npz", "out.jsonl"):
        assert "Resuming after 2,048" in infer(name, "texts.txt", "-o", output).stderr
        right = [*VECTORS[:-1], *text.means(["LAST"])]
        np.testing.assert_allclose(vectors_in(output), right, atol=1e-5)
    assert sent == [(first["id"], 52)] * 2

    service.http.delete(f"/models/{name}/versions/1")
    assert "no longer on this server" in refusal(output="late.npz")


def test_a_folder_keeps_its_names(infer, service):
    name = unique_name()
    service.deploy(colour_classifier(), name=name, image="imagenet", files=[labels_file()])
    Path("photos/z é").mkdir(parents=True)
    colours = {f"photos/{n:02}.PNG": ("red", "green", "blue")[n % 3] for n in range(40)}
    colours["photos/z é/\udcff\n.jpg"] = "blue"
    for path, colour in colours.items():
        Path(path).write_bytes(plain(colour))
    for path in ("photos/17.PNG", "photos/notes.md", "photos/._00.PNG"):
        Path(path).write_bytes(b"no picture")

    done = infer(name, "photos/", "--top-k", 1, "-o", "out.jsonl", status=1)
    assert "photos/17.PNG failed" in done.stderr
    assert "Skipped what is no picture file: 1, such as photos/notes.md" in done.stderr
    rows = rows_of(Path("out.jsonl").read_text())
    found = [(r["name"], r.get("code") or r["outputs"]["y"][0]["label"]) for r in rows]
    assert found == list((colours | {"photos/17.PNG": "invalid_image"}).items())

    infer(name, "x=photos", "-o", "out.npz", status=1)
    with np.load("out.npz") as saved:
        assert saved["row_names"].tolist() == list(colours)
        assert saved["failed_rows"].tolist() == [17]
        assert saved["y"][18:21].argmax(1).tolist() == [0, 1, 2]


def test_outputs_with_no_axis_of_rows_stay_whole(infer, service, tmp_path):
    model = graph("""g (float[1, 3, 2, 2] x) => (int64[4, K] y) <float zero = {0}> {
        bright = Greater(x, zero)
        y = NonZero(bright)
    }""")
    name = service.deploy(model, name=unique_name(), image="imagenet")["model"]
    Path("photos").mkdir()
    assert "holds no pictures" in infer(name, "photos", status=2).stderr
    for colour in ("red", "white"):
        Path(f"photos/{colour}.png").write_bytes(plain(colour))
    rows = rows_of(infer(name, "photos").stdout)
    assert [np.shape(row["outputs"]["y"]) for row in rows] == [(4, 4), (4, 12)]
    assert "as .jsonl" in infer(name, "photos", "-o", "out.npz", status=2).stderr
    assert not list(tmp_path.glob("out.npz*"))
