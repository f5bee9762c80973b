"""Examples on the command line and in models.toml."""

import json

import onnx

from tests.cli.test_commands import run_on
from tests.examples.test_guard import example
from tests.support import text
from tests.support.models import scale
from tests.support.operations import stored_blobs
from tests.support.service import eventually, unique_name


def test_apply_sends_a_text_file_once_and_its_blob_goes_with_the_model(service, tmp_path):
    name = unique_name()
    onnx.save(text.encoder(1), tmp_path / "model.onnx")
    (tmp_path / "tokenizer.json").write_bytes(text.tokenizer_json())
    (tmp_path / "pairs.txt").write_text(f"a cat\tthe cat sat\r\na dog\t{name}\r\n")
    (manifest := tmp_path / "models.toml").write_text(f"""[models.{name}]
        file = "model.onnx"
        task = "rerank"
        tokenizer = "tokenizer.json"
        examples = "pairs.txt"
    """)
    steps = [run_on(service.url, "apply", manifest, "--json")["steps"] for _ in range(2)]
    assert [[step["action"] for step in some].count("upload") for some in steps] == [1, 0]
    (version,) = service.http.get(f"/models/{name}").json()["versions"]
    assert version["builds"][0]["verification"]["examples"] == 2
    assert version["examples"]["sha256"] in stored_blobs(service)
    service.http.delete(f"/models/{name}").raise_for_status()
    eventually(lambda: version["examples"]["sha256"] not in stored_blobs(service))


def test_check_runs_them_with_no_server(tmp_path):
    onnx.save(scale(2), model := tmp_path / "model.onnx")
    examples = [example({"x": [[1, 2, 3, 4]]}, {"y": [[2, 4, 6, 8]]})]
    (file := tmp_path / "examples.json").write_text(json.dumps(examples), "utf-16")
    done = run_on("", "check", model, "--backend", "onnxruntime", "--examples", file)
    assert "yes, end to end, on 1 example" in done.stdout
