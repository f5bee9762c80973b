"""What was typed or chosen stays."""

import numpy as np

from tests.console.browsing import as_file, expect
from tests.support.models import graph, scale
from tests.support.pictures import echo
from tests.support.service import npz, unique_name

FREE = "g (float[?, ?] x, float[?, ?] z) => (y) { y = Add(x, z) }"


def test_a_refused_file_and_dropped_files_leave_the_form_as_it_was(open_console, service):
    console, name = open_console(service, viewport={"width": 1280, "height": 800}), unique_name()
    console.expected_errors.append("422")
    console.visit("upload")
    console.field("Model file").set_input_files(as_file("model.pt", b"not a model"))
    console.field("Model name").fill(name)
    console.field("Precision").select_option("fp16")
    console.button("Upload and build").click()
    expect(console.page.get_by_role("alert")).to_be_in_viewport(ratio=0.9)

    console.field("Model file").set_input_files(as_file("model.onnx", scale()))
    expect(console.card("Inputs and outputs")).to_be_visible()
    console.drop(as_file("labels.json", b"[]"))
    expect(console.page.locator(".notice")).to_contain_text("Not used: labels.json")
    sample = as_file("inputs.npz", npz(x=np.ones((4, 4), np.float32)))
    console.drop(
        as_file("labels.txt", b"a\nb\nc\nd"), sample, as_file("a.md", b""), as_file("b.md", b"")
    )
    expect(console.page.locator(".notice")).to_contain_text("Not used: a.md, b.md")
    expect(console.page.locator(".notice")).to_contain_text("Added labels.txt as the labels.")
    console.page.get_by_text("More options").click()
    console.field("Workspace, MB").fill("0")
    console.page.get_by_text("More options").click()
    console.button("Upload and build").click()
    expect(console.field("Workspace, MB")).to_be_focused()
    console.field("Workspace, MB").fill("")
    console.button("Upload and build").click()
    build = console.ended_build()
    assert (build["model"], build["precision"], build["labels"]) == (name, "fp16", {"y": 4})
    assert service.http.get(f"/models/{name}/versions/1").json()["sample"]
    expect(console.page.locator(".notice")).to_have_count(0)
    assert console.download("Download engine")[0] != console.download("Download ONNX")[0]


def test_json_outlives_a_look_at_the_ranges_and_unnamed_axes_stay_apart(console):
    console.visit(f"upload/{unique_name()}")
    model = graph(FREE)
    for value in model.graph.input:
        for dim in value.type.tensor_type.shape.dim:
            dim.dim_param = "?"
    console.field("Model file").set_input_files(as_file("model.onnx", model))
    console.switch_to("JSON")
    ranges = '{"min": [1, 2], "opt": [1, 2], "max": [3, 2]}'
    typed = f'profiles={{"mine": {{"x": {ranges}, "z": {ranges}}}}}.'
    console.field("Profiles as JSON").fill(typed)
    console.switch_to("Ranges")
    expect(console.card("Profiles").locator("tbody tr")).to_have_count(4)
    console.switch_to("JSON")
    expect(console.field("Profiles as JSON")).to_have_value(typed)
    console.button("Upload and build").click()
    assert list(console.ended_build()["profiles"]) == ["mine"]

    console.visit("upload")
    model.graph.input[0].type.tensor_type.ClearField("shape")
    console.field("Model file").set_input_files(as_file("model.onnx", model))
    console.switch_to("Ranges")
    expect(console.card("Profiles")).to_contain_text("The file gives x no shape")


def test_a_failed_build_is_rebuilt_with_its_ranges_and_a_sample(console, service):
    model = graph("g (float[N, 4] x) => (y) <float[4, 1] w = {1, 2, 3, 4}> { y = MatMul(x, w) }")
    failed = service.upload(model, dims="N=1:3:5", state="x=y").json()["build"]
    console.visit(f"builds/{failed['id']}/again")
    console.switch_to("Ranges")
    expect(console.field("N: largest")).to_have_value("5")
    console.switch_to("As before")
    console.page.get_by_text("More options").click()
    console.field("State between requests").fill("")
    console.field("Precision").select_option("int8")
    rows = np.random.default_rng(0).random((64, 4), np.float32)
    console.drop(as_file("inputs.npz", npz(x=rows)))
    console.button("Queue the build").click()
    options = console.ended_build()["options"]
    assert (options["precision"], options["dims"]) == ("int8", {"N": [1, 3, 5]})


def test_a_request_outlives_other_versions_profiles_and_pages(console, service):
    name = service.deploy(scale(2))["model"]
    console.visit(f"models/{name}/try")
    typed = '{"x": [[1e-9, 0, 0, 7]]}'
    console.field("Inputs").fill(typed)
    console.field("Profile").select_option("default")
    console.drop(as_file("notes.txt", b""))
    expect(console.page.locator(".notice")).to_contain_text("Not used: notes.txt")
    console.field("Inputs").press("Control+End")
    console.page.keyboard.press("Backspace")
    service.deploy(scale(3), name=name)
    expect(console.field("Version")).to_contain_text("2 (live)")
    console.page.keyboard.type("}")
    console.link("Overview").click()
    console.link("Try a request").click()
    console.field("Version").select_option("1")
    expect(console.field("Inputs")).to_have_value(typed)
    console.field("Top classes").fill("2")
    console.button("Send").click()
    expect(console.field("Output y")).to_contain_text("2.0e-9")
    console.field("Top classes").fill("")
    console.field("Softmax").check()
    console.button("Send").click()
    expect(console.field("Output y")).to_contain_text("8.3e-7")

    console.field("Inputs").fill('{\n"x": [[1, 2,]]}')
    console.button("Send").click()
    expect(console.card("Answer")).to_contain_text("The inputs are not valid JSON")
    console.button("Use the example").click()
    expect(console.field("Inputs")).not_to_have_value(typed)


def test_a_picture_of_a_free_size_has_an_example_of_more_than_one_pixel(console, service):
    console.visit(f"models/{service.deploy(echo('N, 3, H, W'))['model']}/try")
    console.button("Send").click()
    expect(console.card("Answer")).to_contain_text(
        " \N{MULTIPLICATION SIGN} ".join(["1", "3", "32", "32"])
    )


def test_a_request_goes_with_its_deleted_model(console, service):
    name = service.deploy(scale())["model"]
    console.visit(f"models/{name}/try")
    console.field("Inputs").fill('{"x": [[1, 2, 3, 4]]}')
    console.field("Top classes").fill("2")
    console.link("Models").first.click()
    expect(console.field("Inputs")).to_have_count(0)
    service.http.delete(f"/models/{name}").raise_for_status()
    service.deploy(graph("g (float[N, 2] other) => (y) { y = Relu(other) }"), name=name)
    console.visit(f"models/{name}/try")
    assert "other" in console.field("Inputs").input_value()
    assert console.field("Top classes").input_value() == ""


def test_a_chosen_version_outlives_other_pages_unless_it_was_live(console, service):
    name = service.deploy(scale(2))["model"]
    console.visit(f"models/{name}/try/1")
    expect(console.field("Version")).to_have_value("1")
    console.link("Overview").click()
    service.deploy(scale(3), name=name, files=[("labels", ("labels.txt", b"a\nb\nc\nd"))])
    console.link("Try a request").click()
    assert console.field("Version").input_value() == "2"
    expect(console.field("Top classes")).to_have_value("5")

    console.field("Version").select_option("1")
    console.link("Overview").click()
    expect(console.field("Version")).to_have_count(0)
    console.link("Try a request").click()
    assert console.field("Version").input_value() == "1"


def test_a_build_that_ends_leaves_a_request_scrolled_as_it_was(open_console, service):
    console = open_console(service, viewport={"width": 1100, "height": 500})
    name = service.deploy(scale())["model"]
    console.visit(f"models/{name}/try")
    editor, places = console.field("Inputs"), "(editor) => [editor.scrollTop, scrollY]"
    editor.fill("{" + "\n" * 60 + '"x": [[1, 2, 3, 4]]}')
    editor.evaluate("(editor) => { editor.scrollTop = 300; scrollTo(0, 150); }")
    assert editor.evaluate(places) == [300, 150]
    service.http.post(f"/models/{name}/versions/1/builds?wait=true", json={"stage": True})
    expect(console.field("Version")).to_contain_text("staged build")
    assert editor.evaluate(places) == [300, 150]
