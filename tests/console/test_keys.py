"""A service of its own, which has keys and starts empty, with no builder."""

import hashlib

import pytest

from tests.console.browsing import as_file, expect
from tests.support import models
from tests.support.service import Service, Worker

ADMIN, INFER = "admin-key-0123456789", "infer-key-0123456789"


@pytest.fixture
def locked(browser, tmp_path):
    settings = {"admin_keys": ADMIN, "infer_keys": INFER, "default_backend": "onnxruntime"}
    with Service(tmp_path, "--no-builder", **settings) as service:
        yield service


def sign_in(console, key):
    expect(console.field("Key")).to_be_focused()
    console.page.keyboard.type(key)
    console.page.keyboard.press("Enter")


def test_from_signing_in_to_losing_the_service(locked, open_console, tmp_path):
    console = open_console(locked)
    console.expected_errors += ["status of 401", "status of 403"]
    console.visit()
    sign_in(console, "clé inconnue ✓")
    expect(console.page.get_by_role("alert")).to_contain_text("That key was not accepted")
    sign_in(console, f" {ADMIN} ")
    console.link("Upload your first model").click()
    console.field("Model file").set_input_files(as_file("double.onnx", models.scale()))
    console.button("Upload and build").click()

    expect(console.page.get_by_text("Waiting for a worker with onnxruntime")).to_be_visible()
    console.button("Cancel build").click()
    console.confirm("Cancel build")
    console.ended_build("cancelled")
    console.link("Rebuild").click()
    console.button("Queue the build").click()
    expect(console.field("Build progress")).to_be_visible()
    with Worker(tmp_path):
        build = console.ended_build()
    expect(console.field("Build log")).to_contain_text("Compiling")
    name, engine = console.download("Download engine")
    assert (name, hashlib.sha256(engine).hexdigest()) == (
        "double-1-engine.onnx",
        build["engine"]["sha256"],
    )

    console.link("Try a request").click()
    console.button("Sign out").click()
    console.page.reload()
    sign_in(console, INFER)
    expect(console.page.get_by_text("Signed in with env:infer:1")).to_be_visible()
    console.button("Send").click()
    expect(console.field("Output y")).to_contain_text("[[0.2, 1.6, 1.2, 0.8]]")
    assert INFER not in console.page.content()
    assert console.run_curl(tmp_path, ENGINESMITH_KEY=INFER)["model"] == "double"
    console.link("Overview").click()
    expect(console.card("Versions")).to_be_visible()
    expect(console.page.get_by_role("main").get_by_role("button")).to_have_count(0)

    console.expected_errors.append("net::ERR_")
    locked.stop()
    expect(console.page.get_by_text("The service does not answer.")).to_be_visible()
    expect(console.card("Versions")).to_be_visible()
