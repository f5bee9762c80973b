"""What the console says is so."""

import io
import json

from PIL import Image

from tests.console.browsing import as_file, expect
from tests.support import detectors
from tests.support.builds import needs_rtx
from tests.support.models import graph, positions, profile_of, scale
from tests.support.operations import NO_GPU, factor_of, held_build
from tests.support.service import Service, eventually, unique_name


def picture(name):
    Image.new("RGB", (128, 64), "red").save(file := io.BytesIO(), "PNG")
    return as_file(name, file.getvalue())


def test_an_upload_that_is_stopped_while_it_is_checked_does_not_stay(console, service):
    name = unique_name()
    console.visit(f"upload/{name}")
    console.field("Model file").set_input_files(as_file("model.onnx", scale()))
    apis = service.children("api.main")
    console.button("Upload and build").wait_for()
    try:
        for process in apis:
            process.suspend()
        console.button("Upload and build").click()
        expect(console.page.get_by_text("Checking the upload…")).to_be_visible()
        console.button("Stop").click()
    finally:
        for process in apis:
            process.resume()
    expect(console.page.get_by_text("The upload was stopped")).to_be_visible()
    events = service.http.get("/events", params={"model": name}).json()["items"]
    assert [event["action"] for event in events] == ["deleted", "uploaded"]


def test_a_name_that_is_taken_is_said_before_the_upload(console, service):
    name = service.deploy(scale(2))["model"]
    console.visit("upload")
    console.field("Model file").set_input_files(as_file(f"{name}.onnx", scale(3)))
    expect(console.page.get_by_text(f"There is already a model named {name}")).to_be_visible()
    console.button("Upload and build").click()
    console.confirm("Go back")
    assert len(service.http.get(f"/models/{name}").json()["versions"]) == 1


def test_a_rebuild_with_a_mended_profile_keeps_the_others(console, service):
    profiles = {
        "short": profile_of(x=([1, 1], [2, 2], [8, 3])),
        "long": profile_of(x=([1, 1], [2, 4], [2, 9])),
    }
    failed = service.upload(positions(6), profiles=json.dumps(profiles)).json()["build"]
    console.visit(f"builds/{failed['id']}")
    console.button("Rebuild with these profiles").click()
    console.page.wait_for_url(lambda url: failed["id"] not in url)
    built = console.ended_build()["profiles"]
    assert {name: one["x"]["max"] for name, one in built.items()} == {
        "short": [8, 3],
        "long": [2, 6],
    }


def test_a_fix_of_two_options_replaces_the_dims_that_failed(console, service):
    failed = service.upload(scale(shape="1, 4"), dims="rows=1:2:6").json()["build"]
    console.visit(f"builds/{failed['id']}")
    console.button("Rebuild with dynamic_batch=true and dims=batch=1:2:6").click()
    console.page.wait_for_url(lambda url: failed["id"] not in url)
    assert console.ended_build()["options"]["dims"] == {"batch": [1, 2, 6]}


@needs_rtx
def test_a_fix_has_a_button_and_a_build_that_cannot_run_is_not_served(open_console, tmp_path):
    with Service(tmp_path, environment=NO_GPU) as service:
        console = open_console(service)
        model = graph("g (float[N, 2, 2] x) => (float[N] y) { y = Det(x) }")
        failed = service.upload(model, backend="tensorrt", dims="N=1:2:3").json()["build"]
        console.visit(f"builds/{failed['id']}")
        console.button("Rebuild with fallback=true").click()
        console.page.wait_for_url(lambda url: failed["id"] not in url)
        assert console.ended_build()["options"]["dims"] == {"N": [1, 2, 3]}

        name = service.deploy(scale(2))["model"]
        service.http.post(
            f"/models/{name}/versions/1/builds?wait=true", json={"backend": "tensorrt"}
        )
        console.visit(f"models/{name}")
        console.expected_errors.append("status of 409")
        console.button("Serve this build").click()
        expect(console.page.locator(".notice")).to_contain_text("cannot run")
        events = service.http.get("/events", params={"model": name}).json()["items"]
        assert "version_changed" not in [event["action"] for event in events]
        assert factor_of(service, name) == 2
        console.page.goto("about:blank")


def test_a_dialog_names_its_model_and_ends_with_its_page(console, service):
    name = service.deploy(scale(), name=unique_name().ljust(64, "m"))["model"]
    console.visit("builds")
    expect(console.link(name).first).to_be_visible()
    assert console.shows_whole_tables()
    console.link(name).first.click()
    console.button("Delete version 1").click()
    expect(console.page.get_by_role("dialog")).to_contain_text(name)
    console.page.go_back()
    expect(console.page.get_by_role("dialog")).to_have_count(0)
    assert factor_of(service, name) == 2


def test_tuning_is_offered_once_and_what_fits_afterwards_is_not_outside(console, service):
    name = service.deploy(scale(2, "N, L"), dims="N=1:2:4,L=1:2:4", pad="off")["model"]
    for _ in range(40):
        service.infer(name, {"x": [[1] * 9]})
    console.visit(f"models/{name}/traffic")
    expect(console.card("Shapes against profiles")).to_contain_text("40 outside")
    with held_build(service):
        console.button("Build with these profiles").click()
        console.page.wait_for_url("**/#/builds/*")
        console.page.go_back()
        expect(console.link("A build of this version is under way")).to_be_visible()
    expect(console.card("Shapes against profiles")).to_contain_text(" 0 outside")


def test_a_server_that_is_away_gets_one_warning_and_lets_nobody_in(open_console, tmp_path):
    with Service(tmp_path, admin_keys="right", environment=NO_GPU) as service:
        name = service.deploy(scale())["model"]
        console, stranger = open_console(service), open_console(service)
        for one in (console, stranger):
            one.expected_errors += ["401", "net::ERR"]
            one.visit(f"models/{name}/traffic")
        console.field("Key").fill("right")
        console.button("Sign in").click()
        expect(console.card("Shapes against profiles")).to_be_visible()
        stranger.field("Key").fill("wrong")

        warnings = console.page.get_by_text("This may be out of date")
        console.page.route("**/models/**", lambda _: None)
        expect(warnings).to_have_count(1)
        console.page.unroute_all()
        expect(warnings).to_have_count(0)

    expect(warnings).to_have_count(1)
    stranger.button("Sign in").click()
    expect(stranger.page.get_by_text("The console cannot start")).to_be_visible()
    expect(stranger.link("Builds")).to_be_hidden()


def test_a_log_whose_stream_ends_early_goes_on(console, service):
    console.page.route("**/logs?*", lambda route: route.fulfill(body=""), times=1)
    with held_build(service):
        build = service.upload(scale(5), wait=False).json()["build"]
        console.visit(f"builds/{build['id']}")
        expect(console.card("Log")).to_be_visible()
    console.ended_build()
    whole = service.http.get(f"/builds/{build['id']}/logs").text
    eventually(lambda: console.field("Build log").text_content() == whole)


def test_dropped_pictures_get_their_boxes_under_their_names(console, service):
    name = service.deploy(detectors.yolo(), task="detect")["model"]
    console.visit(f"models/{name}/try")
    expect(console.button("Send")).to_be_visible()
    console.drop(picture("<b>left.png"), picture("right.png"))
    console.button("Send").click()
    for file in ("<b>left.png", "right.png"):
        expect(console.field(f"Detections in {file}").locator("svg rect").first).to_be_visible()


def test_a_key_is_made_and_revoked_and_both_are_events(open_console, tmp_path):
    with Service(tmp_path, "--no-builder", admin_keys="right", environment=NO_GPU) as service:
        console = open_console(service)
        console.expected_errors.append("401")
        console.visit("keys")
        console.field("Key").fill("right")
        console.button("Sign in").click()
        console.field("Name").fill("team-a")
        expect(console.page.get_by_text("Signed in with env:1")).to_be_visible()
        console.field("Models").fill(", ".join(f"a-model-of-the-team-{n}-*" for n in range(7)))
        console.field("Role").select_option("admin")
        console.button("Make the key").click()
        expect(console.button("Revoke team-a")).to_be_visible()
        assert console.shows_whole_tables()

        limited = open_console(service)
        limited.expected_errors += ["401", "403"]
        limited.visit("keys")
        limited.field("Key").fill(console.field("Secret").text_content())
        limited.button("Sign in").click()
        expect(limited.page.get_by_text("Signed in with team-a")).to_be_visible()
        expect(limited.page.get_by_role("alert")).to_contain_text("no limit to models")
        expect(limited.button("Make the key")).to_be_hidden()

        secret = {"Authorization": f"Bearer {console.field('Secret').text_content()}"}
        assert service.http.get("/models", headers=secret).is_success
        console.button("Revoke team-a").click()
        console.confirm("Revoke")
        expect(console.page.get_by_text("Revoked team-a.")).to_be_visible()
        assert service.http.get("/models", headers=secret).status_code == 401
        console.link("Events").click()
        expect(console.page.locator("tbody tr").first).to_contain_text("key revoked")
        expect(console.page.locator("tbody tr").last).to_contain_text("team-0-* and a-model")
        console.field("By key").fill(" team-a ")
        console.button("Filter").click()
        expect(console.page.get_by_text("No such events")).to_be_visible()
        console.field("By key").fill("env:1")
        console.button("Filter").click()
        expect(console.page.locator("tbody tr")).to_have_count(2)
        expect(limited.page.get_by_role("alert")).to_contain_text("It was revoked")
        console.page.goto("about:blank")


def test_a_staged_upload_says_so_and_is_the_one_that_is_tried(console, service):
    name = unique_name()
    service.upload(scale(2), name=name, stage="true")
    console.visit(f"models/{name}")
    expect(console.page.locator(".heading")).to_contain_text("staged")
    console.page.get_by_role("button", name="Promote").click()
    console.confirm("Promote")
    expect(console.page.get_by_text("Version 1 is live.")).to_be_visible()
    build = service.upload(scale(3), name=name, stage="true").json()["build"]
    console.visit(f"builds/{build['id']}")
    expect(console.page.locator(".heading")).to_contain_text("staged")
    console.link("Try a request").click()
    expect(console.field("Version")).to_have_value("2")

    console.page.go_back()
    console.link("Compare").click()
    expect(console.card("Compatibility")).to_contain_text("With version 1")
    service.deploy(scale(2), name=name)
    expect(console.card("Compatibility")).to_contain_text("With version 3")


def test_a_staged_rebuild_is_the_one_that_is_tried_and_stays_staged(console, service):
    name = service.deploy(scale())["model"]
    again = service.http.post(f"/models/{name}/versions/1/builds?wait=true", json={"stage": True})
    staged = again.json()["build"]["id"]
    console.visit(f"builds/{staged}")
    expect(console.link("Compare")).to_be_visible()
    console.link("Try a request").click()
    with console.page.expect_response("**/infer") as answered:
        console.button("Send").click()
    assert answered.value.json()["build"] == staged
    expect(console.card("With curl")).to_contain_text(staged)

    console.page.go_back()
    console.link("Rebuild").click()
    expect(console.field("Stage it")).to_be_checked()


def test_the_default_profile_leads_to_its_ranges(console, service):
    console.visit(f"builds/{service.deploy(scale())['id']}")
    console.link("Choose other ranges").click()
    console.switch_to("Ranges")
    expect(console.field("N: largest")).to_have_value("2048")


def test_the_first_key_is_said_to_close_the_service(open_console, tmp_path):
    with Service(tmp_path, "--no-builder", environment=NO_GPU) as service:
        console = open_console(service)
        console.visit("keys")
        warning = console.page.get_by_text("This service needs no key yet")
        expect(warning).to_be_visible()
        console.field("Name").fill("first")
        console.button("Make the key").click()
        expect(console.button("Revoke first")).to_be_visible()
        expect(console.button("Sign out")).to_be_visible()
        expect(warning).to_have_count(0)
        console.page.goto("about:blank")
