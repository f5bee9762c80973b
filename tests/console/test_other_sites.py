"""What a real browser does with the service behind a proxy, and on a page of another site."""

import re
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

from tests.console.browsing import expect
from tests.support.models import scale
from tests.support.service import eventually


def test_another_site_s_image_frame_and_fetch_are_refused(browser, service, tmp_path):
    ready = f"{service.url}/v2/models/{service.deploy(scale())['model']}/ready"
    (tmp_path / "index.html").write_text("<!doctype html><meta name=referrer content=no-referrer>")
    scripts = [
        "url => { new Image().src = url }",
        "url => { document.body.appendChild(document.createElement('iframe')).src = url }",
        "url => { fetch(url, {mode: 'no-cors'}) }",
    ]

    def refused():
        (line,) = [
            line
            for line in service.http.get("/metrics").text.splitlines()
            if 'status="403"' in line
        ] or ["0"]
        return float(line.split()[-1])

    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as site, browser.new_page() as page:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        page.goto(f"http://localhost:{site.server_port}/")
        for script in scripts:
            before = refused()
            page.evaluate(script, ready)
            eventually(lambda before=before: refused() > before)
        assert page.goto(ready).status == 200  # As if typed into the address bar.
        site.shutdown()


def test_the_console_opens_at_a_root_path_typed_with_no_last_slash(browser, service):
    def as_proxy(route):
        path = route.request.url.removeprefix(service.url)
        if re.match(r"/ml($|[/?])", path):
            route.fulfill(response=route.fetch(url=f"{service.url}/{path[3:].lstrip('/')}"))
        else:
            route.fulfill(status=404)

    with browser.new_page() as page:
        page.route("**", as_proxy)
        page.goto(f"{service.url}/ml#/system", wait_until="commit")
        expect(page.get_by_role("heading", name="System", exact=True)).to_be_visible()
        assert page.url == f"{service.url}/ml/#/system"
        page.unroute_all(behavior="ignoreErrors")
