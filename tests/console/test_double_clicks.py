"""One intent is one request, whatever the second click or a refresh does."""

from tests.console.browsing import expect
from tests.support.models import scale


def test_a_second_click_does_not_press_the_button_that_took_the_place(console, service):
    name = service.deploy(scale())["model"]
    console.visit(f"models/{name}")
    console.button("Keep loaded").click()
    console.button("Allow unloading").hover()
    console.page.mouse.down(click_count=2)
    console.page.mouse.up(click_count=2)
    console.button("Isolate").click()
    expect(console.button("Allow a shared process")).to_be_visible()
    assert service.http.get(f"/models/{name}").json()["keep_loaded"]
    service.http.delete(f"/models/{name}")


def test_a_button_stays_busy_through_a_refresh(console, service):
    name, held = service.deploy(scale(), stage=True)["model"], []
    console.visit(f"models/{name}")
    console.page.route("**/promote", lambda route: held.append(route))
    promote = console.page.get_by_role("button", name="Promote")
    promote.click()
    console.confirm("Promote")
    service.deploy(scale(), name=name, stage=True, tags='{"drawn": "again"}')
    expect(console.card("Versions")).to_contain_text("drawn=again")
    expect(promote.last).to_have_attribute("aria-disabled", "true")
    promote.last.click(force=True)
    held[0].continue_()
    expect(console.page.get_by_text("Version 1 is live.")).to_be_visible()
    assert len(held) == 1


def test_a_double_click_sends_one_request(console, service):
    name, sent = service.deploy(scale())["model"], []
    console.page.on("request", lambda request: sent.append(request.url.endswith("/infer")))
    console.visit(f"models/{name}/try")
    console.button("Send").dblclick()
    expect(console.field("Output y")).to_be_visible()
    assert sum(sent) == 1
