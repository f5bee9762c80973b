"""No step of a release harms clients unasked."""

from tests.console.browsing import expect
from tests.support.models import scale
from tests.support.service import eventually


def test_a_harmful_build_is_neither_tried_nor_promoted_unasked(console, service):
    name = service.deploy(scale())["model"]
    service.deploy(scale(3), name=name, stage=True)
    wider = service.deploy(scale(2, "N, 5"), name=name, stage=True)
    url, dialog = f"/models/{name}", console.page.get_by_role("dialog")
    service.http.patch(url, json={"canary": {"version": 2, "share": 1}}).raise_for_status()
    eventually(lambda: service.infer(name, {"x": [[1, 1, 1, 1]]}).json()["version"] == 2)

    console.expected_errors.append("net::ERR_")
    console.page.route("**/compare", lambda route: route.abort(), times=1)
    console.visit(f"builds/{wider['id']}/release")
    console.button("Compare again").click()
    expect(console.card("Compatibility")).to_contain_text("not compatible")
    expect(console.card("Requests on trial")).to_have_count(0)

    console.field("Share, %").fill("100")
    console.button("Start a canary").click()
    expect(dialog).to_contain_text("Version 2 has been the canary")
    assert service.http.get(url).json()["canary"]["version"] == 2
    console.confirm("Replace it")
    expect(console.page.get_by_text("The canary has started.")).to_be_visible()

    def has_failed():
        service.infer(name, {"x": [[1, 1, 1, 1]]})
        return service.http.get(url).json()["failed_canary"]

    eventually(has_failed)
    expect(console.card("Requests on trial")).to_have_count(0)
    console.button("Dismiss the ended canary").click()
    for address in (f"builds/{wider['id']}/release", f"models/{name}"):
        console.visit(address)
        console.page.reload()
        console.button(f"Promote build {wider['id'][:8]}").click()
        expect(dialog).to_contain_text("Its clients will have to change. It has failed as a canary")
        console.confirm("Keep it")
        expect(console.page.get_by_text("A canary has ended by itself")).to_have_count(0)
    assert service.http.get(url).json()["live_version"] == 1

    console.page.set_viewport_size({"width": 820, "height": 700})
    assert console.shows_whole_tables()

    console.visit(f"models/{name}/traffic")
    headers = {"X-Request-ID": (refused := "0123456789abcdef" * 4)}
    service.http.post("/infer", json={"model": name, "inputs": {"y": [1]}}, headers=headers)
    row = console.card("Slow and failed requests").get_by_role("row").nth(1)
    for shown in (refused, "422", "Version 1", "127.0.0.1", "prepare "):
        expect(row).to_contain_text(shown)
    for width in (390, 820, 1280):
        console.page.set_viewport_size({"width": width, "height": 700})
        assert console.shows_whole_tables(), width
