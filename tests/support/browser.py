"""A real browser. Chromium's headless shell takes far less CPU time than the whole one."""

import shutil
from contextlib import contextmanager

from tests.support import missing


@contextmanager
def open_browser():
    if not (chromium := shutil.which("chromium-headless-shell")):
        missing("needs Chromium (apt-get install chromium-headless-shell)")
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        missing("needs Playwright (the dev extra)")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)
