"""Managing a model, asking it, and watching its traffic."""

import re

import numpy as np
import pytest

from tests.console.browsing import as_file, expect
from tests.support import models
from tests.support.service import npy, output

HOSTILE = """<img src=x onerror=alert(1)>'"$(touch hit)`touch hit`\\é"""


@pytest.fixture(scope="module")
def lookup(shared_service):
    """A model that no test changes."""
    return shared_service.deploy(models.lookup(), dims="N=1:2:8,L=1:4:16")["model"]


def test_roll_back_rebuild_and_delete(console, service):
    name = service.deploy(models.scale(2.0), dims="N=1:2:4")["model"]
    service.deploy(models.scale(3.0), name=name)

    def factor():
        return output(service.infer(name, {"x": [[1, 1, 1, 1]]}))[0, 0]

    console.visit(f"models/{name}")
    console.button("Roll back: version 1").click()
    expect(console.card("Versions")).to_contain_text("Pinned to version 1")
    expect(console.page.get_by_text("Version 1 is live.")).to_be_visible()
    assert factor() == 2
    console.button("Follow the newest").click()
    expect(console.page.get_by_text("The newest version is live.")).to_be_visible()
    assert factor() == 3

    console.field("Version 1").get_by_role("link", name="Rebuild").click()
    console.field("Batching").select_option("off")
    console.button("Queue the build").click()
    build = console.ended_build()
    assert (build["version"], build["batching"]) == (1, False)
    assert build["profiles"]["default"]["x"]["max"] == [4, 4]

    console.link(name).click()
    console.button("Delete version 2").click()
    console.confirm("Keep it")
    assert factor() == 3
    console.expected_errors.append("status of 404")  # A reading may cross the deletion.
    console.button("Delete version 2").click()
    console.confirm("Delete")
    expect(console.page.get_by_text("Deleted version 2.")).to_be_visible()
    assert factor() == 2
    console.button("Delete model").click()
    console.confirm("Delete model")
    expect(console.page.get_by_role("heading", level=1)).to_have_text("Models")
    console.visit(f"models/{name}")
    expect(console.page.get_by_role("alert")).to_contain_text(f"There is no model '{name}'")


def test_a_rollback_undoes_a_rebuild_and_ends_the_canary(console, service):
    first = service.deploy(models.scale(2.0))
    name, url = first["model"], f"/models/{first['model']}"
    service.http.post(f"{url}/versions/1/builds?wait=true", json={"batching": "off"})
    service.deploy(models.scale(3.0), name=name, stage=True)
    service.http.patch(url, json={"canary": {"version": 2, "share": 1}}).raise_for_status()
    console.visit(f"models/{name}")
    console.button("Roll back").click()
    expect(console.page.get_by_role("dialog")).to_contain_text(first["id"][:8])
    console.confirm("Roll back")
    expect(console.card("Versions")).to_contain_text("rolled back")
    assert service.infer(name, {"x": [[1, 1, 1, 1]]}).json()["build"] == first["id"]


def test_deleting_the_live_version_first_says_which_will_answer(console, service):
    name = service.deploy(models.scale())["model"]
    for _ in range(2):
        service.deploy(models.scale(), name=name)
    console.visit(f"models/{name}")

    def asks(version, words):
        console.button(f"Delete version {version}").click()
        expect(console.page.get_by_role("dialog")).to_contain_text(words)
        console.confirm("Keep it")

    asks(3, "Version 2 will answer.")
    for version, words in ((2, "The pin moves to version 1"), (1, "newer version 3 will answer")):
        console.button(f"Roll back: version {version}").click()
        expect(console.card("Versions")).to_contain_text(f"Pinned to version {version}")
        asks(version, words)


def test_the_example_and_its_curl_line_are_answered(console, lookup, tmp_path):
    console.visit(f"models/{lookup}/try")
    console.button("Send").click()
    expect(console.field("Output y")).to_contain_text("[[20, 20, 20, 20]]")
    console.field("Inputs").fill('{\n  "ids": [[0, 3]]\n}')
    assert console.run_curl(tmp_path)["outputs"]["y"]["data"] == [[10, 40]]

    console.expected_errors.append("status of 422")
    console.field("Inputs").fill(f'{{"ids": [{[0] * 17}]}}')
    console.button("Send").click()
    expect(console.page.get_by_role("alert")).to_contain_text("[1, 17]")

    console.switch_to("Files")
    console.field("ids").set_input_files(as_file("ids.npy", npy(np.array([[2]]))))
    console.button("Send").click()
    expect(console.field("Output y")).to_contain_text("[[30]]")


def test_the_example_keeps_to_multiples_defaults_and_strings(console, service):
    model = models.graph("""
        g (float[length] x, string[1] word, float gain) => (float[?, 4] y, string[1] said)
        <float gain = {10}, int64[2] rows = {-1, 4}> {
            scaled = Mul(x, gain)
            y = Reshape(scaled, rows)
            said = Identity(word)
        }""")
    build = service.deploy(model, dims="length=4:8:16")
    assert [rule["multiple_of"] for rule in build["inputs"][0]["axis_rules"]] == [4]
    console.visit(f"models/{build['model']}/try")
    editor = console.field("Inputs")
    expect(editor).to_have_value(re.compile('"word": \\["hello world"\\]\n}'))
    editor.fill(editor.input_value().replace("hello world", "a,b],c"))
    console.button("Send").click()
    expect(console.field("Output y")).to_contain_text("[[1, 8, 6, 4]]")
    expect(console.field("Output said")).to_contain_text('["a,b],c"]')


def test_names_stay_text_and_integers_stay_exact(console, service, tmp_path):
    model = models.identity("int64")
    model.graph.input[0].name = model.graph.node[0].input[0] = HOSTILE
    model.graph.output[0].name = model.graph.node[0].output[0] = "__proto__"
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = HOSTILE

    def shows_as_text(part):
        expect(part).to_contain_text(HOSTILE)
        expect(console.page.locator("main img")).to_have_count(0)

    console.visit("upload")
    console.field("Model file").set_input_files(as_file("<img src=x>.onnx", model))
    console.switch_to("Ranges")
    shows_as_text(console.card("Profiles"))
    console.button("Upload and build").click()
    name = console.ended_build()["model"]
    shows_as_text(console.card("Inputs, outputs and profiles"))

    console.link("Try a request").click()
    large = 2**63 - 1
    editor = console.field("Inputs")
    editor.fill(editor.input_value().replace("[[1, 1]]", f"[[{large}, 1]]"))
    console.button("Send").click()
    expect(console.field("Output __proto__")).to_contain_text(f"[[{large}, 1]]")
    assert console.run_curl(tmp_path)["outputs"]["__proto__"]["data"] == [[large, 1]]
    assert list(tmp_path.iterdir()) == []
    console.link("Traffic").click()
    shows_as_text(console.card("Shapes against profiles"))

    model.graph.node[0].name, model.graph.node[0].op_type = HOSTILE, "NoSuchOperator"
    console.visit(f"builds/{service.upload(model, name=name).json()['build']['id']}")
    shows_as_text(console.card("Findings"))
    shows_as_text(console.field("Build log"))


def test_traffic_is_plotted_and_its_suggestion_is_built(console, service):
    name = service.deploy(models.lookup(), dims="N=1:2:8,L=1:4:16")["model"]
    console.visit(f"models/{name}/traffic")
    expect(console.page.get_by_text("No shapes have been seen yet.")).to_be_visible()
    expect(console.page.get_by_role("img", name="Throughput. Answered: 0,")).to_be_visible()
    for rows, length in [(3, 4)] * 30 + [(1, 40)] * 20:
        service.infer(name, {"ids": np.zeros((rows, length), int)})

    expect(console.page.locator(".tiles")).to_contain_text("Answered30Failed20")
    expect(console.page.get_by_role("img", name="Runs by batch size. 3: 30 runs")).to_be_visible()
    expect(console.card("Latency").locator("path.first")).to_have_attribute("d", re.compile("^M"))
    expect(console.card("Failures")).to_contain_text("shape_outside_profile20")
    console.page.reload()
    lengths = "Requests by L. 4: 30 requests, 40: 20 requests (20 refused)"
    expect(console.page.get_by_role("img", name=lengths)).to_contain_text("default: 1 to 16")

    console.button("Build with these profiles").click()
    assert any(
        ranges["ids"]["max"][1] >= 40 for ranges in console.ended_build()["profiles"].values()
    )


def test_a_request_by_keyboard_alone(console, lookup):
    keyboard = console.page.keyboard

    def tab_to(control):
        expect(control).to_be_visible()
        for _ in range(500):
            keyboard.press("Tab")
            if control.evaluate("(element) => element === document.activeElement"):
                return
        pytest.fail(f"Tab does not reach {control}")

    console.visit(f"models/{lookup}")
    tab_to(console.button("Delete model"))
    keyboard.press("Enter")
    expect(console.button("Keep it")).to_be_focused()
    keyboard.press("Escape")
    expect(console.button("Delete model")).to_be_focused()
    tab_to(console.link("Try a request"))
    # The page is drawn again under the focus.
    console.service.http.patch(f"/models/{lookup}", json={"keep_loaded": True})
    expect(console.button("Allow unloading")).to_be_visible()
    keyboard.press("Enter")
    tab_to(console.field("Inputs"))
    keyboard.press("Control+A")
    keyboard.type('{"ids": [[3]]}')
    keyboard.press("Control+Enter")
    expect(console.field("Output y")).to_contain_text("[[40]]")


def test_every_view_fits_a_phone(open_console, service, lookup):
    console = open_console(service, viewport={"width": 360, "height": 700})
    service.infer(lookup, {"ids": [[1]]})
    build = f"builds/{service.http.get(f'/models/{lookup}').json()['builds'][0]['id']}"
    model = [f"models/{lookup}{tab}" for tab in ("", "/traffic", "/try")]
    for address in ("models", "upload", "builds", "system", build, f"{build}/again", *model):
        console.visit(address)
        console.page.reload()
        expect(console.page.get_by_role("heading", level=1)).to_be_visible()
        expect(console.page.locator(".loading")).to_have_count(0)
        assert console.page.evaluate("document.documentElement.scrollWidth") == 360, address
    heights = {link.bounding_box()["height"] for link in console.page.locator(".top nav a").all()}
    assert max(heights) < 40  # Each is on one line.
    console.button("Send").click()
    expect(console.field("Output y")).to_be_in_viewport()


def test_the_theme_follows_the_system_until_one_is_chosen(open_console, service):
    console = open_console(service, color_scheme="dark")
    console.visit("system")
    expect(console.card("Runtimes").get_by_role("row", name="ONNX Runtime")).to_contain_text("CPU")
    body = console.page.locator("body")
    expect(body).to_have_css("background-color", "rgb(18, 18, 20)")
    console.button("Light theme").click()
    console.page.reload()
    expect(body).to_have_css("background-color", "rgb(246, 245, 243)")


def test_stage_compare_canary_and_promote(console, service):
    name = service.deploy(models.scale(2.0))["model"]
    console.visit(f"upload/{name}")
    console.field("Model file").set_input_files(as_file("next.onnx", models.scale(-2.0)))
    console.field("Stage it").check()
    console.button("Upload and build").click()
    build = console.ended_build()
    expect(console.card("Latency").locator("circle")).to_have_count(len(build["speed"]["timings"]))

    console.link(name).click()
    expect(console.field("Version 2")).to_contain_text("staged")
    console.link("Compare").click()
    expect(console.card("Answers")).to_contain_text("-1.000000")
    console.field("Share, %").fill("100")
    console.button("Start a canary").click()
    expect(console.button("End the canary")).to_be_visible()
    assert output(service.infer(name, {"x": [[1, 1, 1, 1]]}))[0, 0] == -2
    expect(console.card("Requests on trial")).to_contain_text("canary")
    console.button(f"Promote build {build['id'][:8]}").click()
    console.confirm("Promote")
    expect(console.page.get_by_text("Version 2 is live.")).to_be_visible()
    model = service.http.get(f"/models/{name}").json()
    assert (model["live_version"], model["canary"]) == (2, None)
