import shutil
from contextlib import ExitStack

import pytest

from tests.console.browsing import Console
from tests.support import missing


@pytest.fixture(scope="module")
def browser():
    """Not for the whole session: Playwright holds an event loop, which would break asyncio.run."""
    if not (chromium := shutil.which("chromium")):
        missing("needs Chromium (apt-get install chromium)")
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        missing("needs Playwright (the dev extra)")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def open_console(browser):
    with ExitStack() as stack:
        yield lambda service, **options: stack.enter_context(Console(browser, service, **options))


@pytest.fixture
def console(open_console, service):
    return open_console(service)
