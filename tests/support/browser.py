"""A real browser. Chromium's headless shell takes far less CPU time than the whole one."""

import shutil
from contextlib import contextmanager

from tests.support import missing
from tests.support.packages import require


@contextmanager
def open_browser():
    if not (chromium := shutil.which("chromium-headless-shell")):
        missing("needs Chromium (apt-get install chromium-headless-shell)")
    with require("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)
