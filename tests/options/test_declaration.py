"""One declaration gives an option to the parser, the clients, the document and the console."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import enginesmith
from enginesmith.cli.fixes import with_flags
from tests.console.browsing import Console, as_file, expect
from tests.console.conftest import browser  # noqa: F401
from tests.support import text
from tests.support.service import Service, refusal

PACKAGE = Path(enginesmith.__file__).parent
CLASS_LINE = "class TextOptions(OptionGroup):\n"
DECLARATION = """\
    doc_stride: Annotated[int, Meta(ge=1, le=512)] | None = option(
        "Stride", "How many tokens two windows share.", tasks=("embed",)
    )
"""
MANIFEST = """
[models.declared]
file = "model.onnx"
tokenizer = "tokenizer.json"
task = "embed"
doc_stride = 3
"""


@pytest.fixture(scope="module")
def extended(tmp_path_factory):
    """Serves a copy of the package that differs only by the declaration."""
    folder = tmp_path_factory.mktemp("declaration")
    copy = shutil.copytree(PACKAGE, folder / "app" / "enginesmith")
    shutil.copytree(PACKAGE.parents[1] / "migrations", folder / "migrations")
    source = copy / "tasks" / "text" / "options.py"
    source.write_text(source.read_text().replace(CLASS_LINE, CLASS_LINE + DECLARATION))
    (folder / "model.onnx").write_bytes(text.encoder().SerializeToString())
    (folder / "tokenizer.json").write_bytes(text.tokenizer_json())
    (folder / "models.toml").write_text(MANIFEST)
    environment = {"PYTHONPATH": str(copy.parent)}
    with Service(folder, environment=environment, default_backend="onnxruntime") as service:
        yield service


def python(service, *arguments):
    environment = service.environment | {"ENGINESMITH_URL": service.url}
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=service.folder, env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


def test_a_new_option_has_a_flag(extended):
    words = "upload model.onnx --tokenizer tokenizer.json --task embed --doc-stride 1 --no-wait"
    reply = python(extended, "-m", "enginesmith", *words.split(), "--json")
    assert json.loads(reply)["build"]["options"]["doc_stride"] == 1


def test_a_new_option_is_a_keyword_of_the_client_and_is_stored(extended):
    files = {"tokenizer": extended.folder / "tokenizer.json"}
    with enginesmith.Client(extended.url) as client:
        model = extended.folder / "model.onnx"
        first = client.upload(model, task="embed", doc_stride=2, wait=False, **files)
        again = client.rebuild("model", first["version"], wait=False)
    assert extended.build(again["build"]["id"])["options"]["doc_stride"] == 2


def test_a_new_option_is_a_key_of_models_toml(extended):
    python(extended, "-m", "enginesmith", "apply", "models.toml")
    assert extended.http.get("/models/declared").json()["builds"][0]["options"]["doc_stride"] == 3


@pytest.mark.parametrize(
    ("fields", "words"),
    [({"task": "embed", "doc_stride": 513}, "from 1 to 512"), ({"doc_stride": 1}, "task=embed")],
)
def test_a_new_option_is_checked(extended, fields, words):
    assert words in refusal(extended.upload(text.encoder(), **fields), 422, "invalid_option")


def test_a_new_option_is_in_the_openapi_document(extended):
    schemas = extended.http.get("/openapi.json").json()["components"]["schemas"]
    limits = {"type": "integer", "minimum": 1, "maximum": 512}
    described = limits | {"description": "How many tokens two windows share."}
    assert schemas["UploadForm"]["properties"]["doc_stride"] == described
    assert limits in schemas["BuildOptions"]["properties"]["doc_stride"]["anyOf"]


def test_a_new_option_has_a_field_in_the_console(extended, browser):  # noqa: F811
    with Console(browser, extended) as console:
        console.visit("upload/typed")
        console.field("Model file").set_input_files(as_file("model.onnx", text.encoder()))
        console.field("What the model does").select_option("rerank")
        expect(console.page.get_by_text("Stride")).to_be_hidden()
        console.field("What the model does").select_option("embed")
        console.field("Tokenizer").set_input_files(extended.folder / "tokenizer.json")
        console.field("Stride").fill("4")
        console.button("Upload and build").click()
        assert console.ended_build()["options"]["doc_stride"] == 4


@pytest.mark.parametrize(
    ("name", "words"), [("dynamic_batch", "--dynamic-batch"), ("normalize", "--normalize true")]
)
def test_a_fix_gives_a_value_to_the_flags_that_take_one(name, words):
    assert with_flags([{"name": name, "value": "true"}]) == words
