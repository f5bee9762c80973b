"""What a real browser lets a page of another site do to a service with no key."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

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
