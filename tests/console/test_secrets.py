"""No click, refresh or refusal loses the secret of a new key."""

from tests.console.browsing import expect
from tests.support.operations import NO_GPU
from tests.support.service import Service


def test_the_first_secret_outlasts_all_that_follows(open_console, tmp_path):
    with Service(tmp_path, "--no-builder", environment=NO_GPU) as service:
        console = open_console(service)
        page, secrets, held = console.page, console.field("Secret"), []
        console.expected_errors += ["status of 401", "status of 409"]
        console.visit("keys")
        expect(page.get_by_text("No named keys")).to_be_visible()

        # The key is made, and the list is refused for want of it before its secret arrives.
        page.route("**/keys", lambda route: held.append((route, route.fetch())))
        console.field("Name").fill("first")
        with page.expect_response(lambda reply: "keys?" in reply.url and reply.status == 401):
            console.button("Make the key").dblclick()
            console.field("Name").press("Enter")
        ((route, reply),) = held
        route.fulfill(response=reply)
        page.unroute("**/keys")
        first = reply.json()["key"]
        expect(console.button("Revoke first")).to_be_visible()
        expect(secrets).to_have_text([first])

        console.field("Name").fill("first")
        console.button("Make the key").click()
        expect(page.get_by_role("alert")).to_contain_text("There is already a key")
        console.field("Name").fill("second")
        console.button("Make the key").click()
        expect(console.button("Revoke second")).to_be_visible()
        console.link("Models").click()
        expect(secrets).to_contain_text([first, "esk_"])
        console.button("I have saved the secret of second").click()

        console.button("Sign out").click()
        console.confirm("Go back")
        expect(secrets).to_have_text([first])
        console.button("Sign out").click()
        console.confirm("Sign out")
        expect(console.field("Key")).to_be_visible()
        assert first not in page.content()
        page.goto("about:blank")
