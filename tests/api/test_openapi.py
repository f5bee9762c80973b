"""The OpenAPI document is whole and true, and its page works offline."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from fastapi import routing

from enginesmith.api.app import create_framework
from enginesmith.api.http.middleware import inference_handler
from enginesmith.api.openapi.document import build_document
from enginesmith.options.build import BUILD_OPTIONS
from tests.support.browser import open_browser
from tests.support.packages import require
from tests.support.service import Service, refusal

CLASSIFIER = Path(__file__).parents[2] / "examples" / "classifier.onnx"
# Not the checks that schemas alone decide what is taken: input is read leniently, and then
# checked against a model. 503 and 504 are answers that the document promises.
SCHEMATHESIS = """
[checks]
negative_data_rejection.enabled = false
positive_data_acceptance.enabled = false
not_a_server_error.expected-statuses = ["2xx", "3xx", "4xx", "503", "504"]

[parameters]
"path.name" = "classifier"
"path.version" = "1"
"path.build_id" = "{build}"
"query.wait" = "false"
"""


@pytest.fixture(scope="module")
def document():
    return build_document(create_framework())


@pytest.fixture(scope="module")
def operations(document):
    return {
        f"{method.upper()} {path}": operation
        for path, methods in document["paths"].items()
        for method, operation in methods.items()
    }


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    settings = {"admin_keys": "k", "max_queued_builds": 1, "default_backend": "onnxruntime"}
    with Service(tmp_path_factory.mktemp("openapi"), **settings) as running:
        running.first_build = running.deploy(CLASSIFIER, name="classifier")["id"]
        yield running


def test_every_route_is_described(operations):
    routed = {
        f"{method} {route.path_format}"
        for route in routing.iter_route_contexts(create_framework().routes)
        for method in route.methods - {"HEAD"}
    }
    bare = {name for name in operations if inference_handler(name.removeprefix("POST "))}
    assert len(bare) == 11
    assert all("Server-Timing" in operations[name]["responses"]["200"]["headers"] for name in bare)
    assert routed | bare == operations.keys()
    assert len({operation["operationId"] for operation in operations.values()}) == len(operations)


def test_every_body_is_described_with_an_example(operations):
    for name, operation in operations.items():
        if name.startswith(("POST", "PATCH")) and not name.endswith(("/cancel", "/unregister")):
            assert "example" in next(iter(operation["requestBody"]["content"].values())), name


def test_every_build_option_and_file_is_described(document):
    schemas = document["components"]["schemas"]
    files = ("file", "data", "examples", "sample", "labels", "tokenizer")
    version = ("stage", "tags", "if_changed", "version")
    assert schemas["BuildOptions"]["properties"].keys() == {*BUILD_OPTIONS, "stage"}
    assert schemas["RefitForm"]["properties"].keys() == {*files, *version}
    assert schemas["UploadForm"]["properties"].keys() == {
        *BUILD_OPTIONS,
        *files,
        "name",
        *version,
        "uses",
    }
    for name, schema in schemas["UploadForm"]["properties"].items():
        for word in schema.get("enum", ()):
            assert BUILD_OPTIONS[name].read(word) == word


def test_errors_have_our_form(document, operations):
    assert "ValidationError" not in str(document)
    for name, operation in operations.items():
        for status, reply in operation["responses"].items():
            assert status < "400" or "Error" in str(reply), (name, status)


def test_the_document_and_its_examples_are_valid(document):
    require("schemathesis").openapi.from_dict(document).validate()
    validate = require("jsonschema_rs").validate

    def examples(node):
        if isinstance(node, dict):
            if "example" in node:
                yield node["schema"], node["example"]
            if isinstance(node.get("examples"), list):  # A property has that name too.
                yield from ((node, example) for example in node["examples"])
            node = list(node.values())
        for child in node if isinstance(node, list) else ():
            yield from examples(child)

    found = list(examples(document))
    assert len(found) > 50
    for schema, example in found:
        validate({"components": document["components"], **schema}, example)


def test_the_document_says_which_routes_need_a_key(guarded, operations):
    with guarded.client(headers={}) as keyless:
        for name, operation in operations.items():
            response = keyless.request(*re.sub(r"{\w+}", "1", name).split())
            assert (response.status_code == 401) == (operation.get("security") != []), name


def test_example_requests_are_answered(guarded, operations):
    for path in ("/infer", "/v2/models/{name}/infer"):
        body = operations[f"POST {path}"]["requestBody"]["content"]["application/json"]["example"]
        assert guarded.http.post(path.format(name="classifier"), json=body).status_code == 200


@pytest.mark.parametrize(
    ("path", "allowed"),
    [("/infer", "POST"), ("/v2/models/m/infer", "POST"), ("/models/m", "GET, PATCH, DELETE")],
)
def test_a_wrong_method_is_told_the_right_ones(guarded, path, allowed):
    response = guarded.http.put(path)
    assert allowed in refusal(response, 405, "method_not_allowed")
    assert response.headers["allow"] == allowed


def test_the_page_asks_for_a_key_and_uses_only_this_host(guarded):
    with open_browser() as browser:
        page = browser.new_page()
        page.set_default_timeout(120_000)
        fetched, errors = [], []
        page.on("request", lambda request: fetched.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(f"{guarded.url}/docs")
        page.get_by_label("Admin key").fill("k")
        page.keyboard.press("Enter")
        upload = page.locator("#operations-Models-upload_model_models_post")
        upload.locator(".opblock-summary-control").click()
        upload.get_by_role("button", name="Try it out").click()
        upload.locator("input[type=file]").first.set_input_files(CLASSIFIER)
        with page.expect_response(f"{guarded.url}/models?*") as sent:
            upload.get_by_role("button", name="Execute").click()
        assert sent.value.status == 202, sent.value.text()
        build = sent.value.json()["build"]
        assert build["options"] == guarded.build(guarded.first_build)["options"]
        guarded.http.delete(f"/models/classifier/versions/{build['version']}").raise_for_status()
        upload.locator(".opblock-summary-control").click()

        page.locator("#operations-Inference-infer .opblock-summary-control").click()
        page.get_by_role("button", name="Try it out").click()
        with page.expect_response(f"{guarded.url}/infer") as sent:
            page.get_by_role("button", name="Execute").click()
        assert sent.value.json()["outputs"]["probabilities"]["shape"] == [1, 3]
    assert not errors
    assert all(url.startswith((guarded.url, "data:", "blob:")) for url in fetched), fetched


def test_schemathesis_finds_no_fault(guarded, tmp_path):
    """Last in this file, as it deletes the model in the end."""
    require("schemathesis")
    (tmp_path / "schemathesis.toml").write_text(SCHEMATHESIS.format(build=guarded.first_build))
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{guarded.url}/openapi.json"]
    command += ["-H", "Authorization: Bearer k", "--seed", "1", "--max-examples", "5"]
    command += ["--phases", "fuzzing", "--suppress-health-check", "all", "--no-shrink"]
    for choice in ("--exclude-method", "--include-method"):
        run = subprocess.run(
            [*command, choice, "DELETE"], cwd=tmp_path, capture_output=True, text=True
        )
        assert run.returncode == 0, run.stdout + run.stderr
    assert "Traceback" not in guarded.log
