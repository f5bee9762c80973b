"""The console in a browser, watched for script errors and for requests that leave the service."""

import json
import os
import subprocess

from tests.support.service import PATIENCE


def expect(subject):
    from playwright import sync_api

    sync_api.expect.set_options(timeout=PATIENCE * 1000)
    return sync_api.expect(subject)


def as_file(name, content):
    content = content if isinstance(content, bytes) else content.SerializeToString()
    return {"name": name, "mimeType": "application/octet-stream", "buffer": content}


class Console:
    def __init__(self, browser, service, **options):
        self.service = service
        # Chromium logs every refused request as an error. A test names those that it causes.
        self.expected_errors = []
        self._errors, self._addresses = [], []
        # With no GPU, drawing an animation takes a core from the build that it waits for.
        self._context = browser.new_context(reduced_motion="reduce", **options)
        self._context.set_default_timeout(PATIENCE * 1000)
        self._context.on("request", lambda request: self._addresses.append(request.url))
        self.page = self._context.new_page()
        self.page.on("pageerror", lambda error: self._errors.append(str(error)))
        self.page.on(
            "console", lambda line: line.type == "error" and self._errors.append(line.text)
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._context.close()
        assert [e for e in self._errors if not any(x in e for x in self.expected_errors)] == []
        ours = (f"{self.service.url}/", f"blob:{self.service.url}/")
        assert [address for address in self._addresses if not address.startswith(ours)] == []

    def visit(self, address=""):
        self.page.goto(f"{self.service.url}/#/{address}")

    def card(self, title):
        return self.page.get_by_role("region", name=title, exact=True)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def link(self, name):
        return self.page.get_by_role("link", name=name, exact=True)

    def field(self, label):
        return self.page.get_by_label(label, exact=True)

    def switch_to(self, choice):
        self.page.get_by_role("radiogroup").get_by_text(choice, exact=True).click()

    def confirm(self, name):
        self.page.get_by_role("dialog").get_by_role("button", name=name).click()

    def shows_whole_tables(self):
        """Leaves out those that are folded away, which keep the layout of an earlier width."""
        return self.page.locator(".scroll:visible").evaluate_all(
            "all => all.length > 0 && all.every(one => one.scrollWidth <= one.clientWidth)"
        )

    def drop(self, *files):
        self.page.evaluate(
            """(files) => {
                const dataTransfer = new DataTransfer();
                for (const [name, bytes] of files) {
                    dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
                }
                document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
            }""",
            [[file["name"], list(file["buffer"])] for file in files],
        )

    def download(self, button):
        """The file's name and content."""
        with self.page.expect_download() as started:
            self.button(button).click()
        return started.value.suggested_filename, started.value.path().read_bytes()

    def ended_build(self, state="succeeded"):
        """Waits on a build's page until it has ended, and returns the API's account of it."""
        self.page.wait_for_url("**/#/builds/*")
        expect(self.link("Rebuild")).to_be_visible()
        build = self.service.build(self.page.url.rpartition("/")[2])
        assert build["state"] == state, build
        expect(self.page.locator(".heading")).to_contain_text(state)
        return build

    def run_curl(self, folder, **environment):
        """Pastes the page's curl command into a shell, and returns the answer."""
        ran = subprocess.run(
            ["sh", "-c", self.field("curl command").text_content()],
            cwd=folder,
            env={"PATH": os.environ["PATH"], **environment},
            capture_output=True,
            check=True,
        )
        return json.loads(ran.stdout)
