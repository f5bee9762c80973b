"""From a file to a finished build."""

import hashlib
import io
import re
from pathlib import Path

import numpy as np
import onnx
from PIL import Image

from tests.api.routes.test_default_names import vague_name
from tests.console.browsing import as_file, expect
from tests.support import faults, models
from tests.support.operations import require_rtx
from tests.support.service import npz, output, unique_name

CASES = Path(__file__).parent.parent / "cases"


def start_build(console):
    console.field("Model name").fill(name := unique_name())
    console.button("Upload and build").click()
    return name


def choose(console, *files):
    console.visit("upload")
    console.field("Model file").set_input_files(files)


def test_a_dropped_model_is_built_with_the_profiles_of_the_form(console):
    console.visit()
    expect(console.link("Upload a model")).to_be_visible()
    console.drop(as_file("summer.onnx", models.masked_sum()))
    expect(console.card("Inputs and outputs").get_by_role("row", name="mask")).to_have_text(
        "maskinputINT64N \u00d7 L"
    )
    console.switch_to("Ranges")
    console.field("Profile name").fill("short")
    console.field("L: largest").fill("16")
    start_build(console)
    expect(console.field("L: optimal")).to_be_focused()  # It is still 128.
    console.field("L: optimal").fill("8")
    console.button("Add a profile").click()
    console.field("Profile 2").get_by_label("N: largest").fill("9")
    start_build(console)

    build = console.ended_build()
    short = {"min": [1, 1], "opt": [8, 8], "max": [32, 16]}
    long = {"min": [1, 1], "opt": [8, 128], "max": [9, 512]}
    assert build["profiles"] == {
        "short": {"x": short, "mask": short},
        "profile-2": {"x": long, "mask": long},
    }
    expect(console.card("Verification").locator("header")).to_contain_text("passed")
    log = console.service.http.get(f"/builds/{build['id']}/logs").text
    assert "Compiling" in log
    expect(console.field("Build log")).to_have_text(log)
    name, engine = console.download("Download engine")
    assert name == f"{build['model']}-1-engine.onnx"
    assert hashlib.sha256(engine).hexdigest() == build["engine"]["sha256"]


def test_a_fixed_batch_is_freed_and_given_a_range(console):
    choose(console, as_file("fixed.onnx", models.scale(shape="1, 4")))
    console.switch_to("Ranges")
    expect(console.card("Profiles")).to_contain_text("All sizes of this model are fixed")
    console.field("Free the batch size").check()
    console.switch_to("JSON")
    console.field("Free the batch size").uncheck()
    expect(console.field("Profiles as JSON")).to_have_count(0)
    console.field("Free the batch size").check()
    console.switch_to("Ranges")
    console.field("batch: largest").fill("12")
    start_build(console)
    assert console.ended_build()["profiles"]["default"]["x"]["max"] == [12, 4]

    console.link("Rebuild").click()
    console.field("Free the batch size").uncheck()
    console.button("Queue the build").click()
    assert console.ended_build()["inputs"][0]["shape"] == [1, 4]
    expect(console.card("Findings")).to_contain_text("rebuild with the earlier options")


def test_external_weights_are_asked_for_by_name(console, tmp_path):
    model = models.graph("g (float[N, 4] x) => (float[N, 4] y) { y = Mul(x, k) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.full(4, 3, np.float32), "k"))
    external = {"save_as_external_data": True, "location": "poids é.bin", "size_threshold": 0}
    onnx.save(model, tmp_path / "model.onnx", **external)
    choose(console, tmp_path / "model.onnx")
    start_build(console)
    expect(console.page.get_by_role("alert")).to_contain_text("Add poids é.bin.")
    console.field("Add weight files").set_input_files(tmp_path / "poids é.bin")
    name = start_build(console)
    console.ended_build()
    assert output(console.service.infer(name, {"x": [[1, 2, 3, 4]]})).tolist() == [[3, 6, 9, 12]]


def test_a_file_that_is_not_onnx_gets_the_services_explanation(console):
    console.expected_errors.append("status of 422")
    choose(console, CASES / "git_lfs_pointer.onnx")
    expect(console.page.get_by_text("This does not look like an ONNX model")).to_be_visible()
    start_build(console)
    expect(console.page.get_by_role("alert")).to_contain_text(re.compile("Fix.*git lfs pull"))


def test_a_failed_build_shows_cause_place_and_fix(console):
    choose(console, CASES / "custom_op.onnx")
    start_build(console)
    build = console.ended_build("failed")
    error = next(finding for finding in build["findings"] if finding["severity"] == "error")
    expect(console.card("Findings").get_by_role("listitem").first.locator("dd")).to_contain_text(
        [error["message"], error["node"], error["fix"]]
    )
    console.link(build["model"]).click()
    expect(console.page.get_by_text("Its newest build has failed.")).to_be_visible()


def test_a_failed_build_offers_its_reproducer(console, tmp_path):
    require_rtx()
    build = console.service.upload(faults.aborting(tmp_path), backend="tensorrt").json()["build"]
    console.visit(f"builds/{build['id']}")
    name, content = console.download("Download reproducer")
    assert name == f"{build['model']}-1-reproducer.zip"
    assert faults.Reproducer(content).nodes == ["fault"]


def test_a_picture_is_answered_with_labels(console, tmp_path):
    colours = models.graph("""
        g (float[N, 3, 224, 224] pixels) => (float[N, 3] y) {
            y = ReduceMean <axes = [2, 3], keepdims = 0> (pixels)
        }""")
    choose(console, as_file("colours.onnx", colours))
    console.field("Requests send").select_option("imagenet")
    console.field("Labels").set_input_files(as_file("labels.txt", b"red\ngreen\n<i>blue</i>\n"))
    start_build(console)
    console.ended_build()
    console.link("Try a request").click()

    picture = io.BytesIO()
    Image.new("RGB", (40, 30), "blue").save(picture, "PNG")
    (path := tmp_path / """it's "blue"; a,b $HOME.png""").write_bytes(picture.getvalue())
    console.field("pixels").set_input_files(path)
    console.field("Top classes").fill("2")
    console.button("Send").click()
    expect(console.field("Output y").locator("td:first-child")).to_have_text(
        ["<i>blue</i>", "green"]
    )
    [classes] = console.run_curl(tmp_path)["outputs"]["y"]["classes"]
    assert [one["label"] for one in classes] == ["<i>blue</i>", "green"]

    console.switch_to("JSON")
    name, request = console.download("Save request.json")
    (tmp_path / name).write_bytes(request)
    assert console.run_curl(tmp_path)["outputs"]["y"]["shape"] == [1, 3]


def test_another_file_under_a_vague_name_needs_a_name_or_a_yes(console, service):
    name = service.deploy(models.scale(2), name=vague_name())["model"]
    console.expected_errors.append("status of 409")
    # As if the other upload came after the page's look at the names.
    console.page.route("**/repository/index", lambda route: route.fulfill(json=[]))
    console.visit("upload")
    console.field("Model file").set_input_files(as_file(f"{name}.onnx", models.scale(3)))
    console.button("Upload and build").click()
    expect(console.page.get_by_role("alert")).to_contain_text("Give it a name of its own")
    console.page.unroute("**/repository/index")
    console.button("Upload and build").click()
    console.confirm("Add a version")
    build = console.ended_build()
    assert (build["model"], build["version"]) == (name, 2)


def test_only_a_rebuild_that_is_queued_replaces_the_sample(console, service):
    build = service.deploy(models.scale())
    url = f"/models/{build['model']}/versions/1"
    console.expected_errors.append("status of 422")
    console.visit(f"builds/{build['id']}/again")
    sample = npz(x=np.ones((2, 4), np.float32))
    console.field("Sample inputs").set_input_files(as_file("inputs.npz", sample))
    console.switch_to("JSON")
    console.field("Profiles as JSON").fill("{")
    console.button("Queue the build").click()
    expect(console.page.get_by_role("alert")).to_contain_text("The build was not queued")
    assert service.http.get(url).json()["sample"] is None
    console.switch_to("Automatic")
    console.button("Queue the build").click()
    console.page.wait_for_url(lambda address: build["id"] not in address)
    console.ended_build()
    assert service.http.get(url).json()["sample"]["bytes"] == len(sample)
