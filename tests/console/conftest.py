from contextlib import ExitStack

import pytest

from tests.console.browsing import Console
from tests.support.browser import open_browser


@pytest.fixture(scope="module")
def browser():
    """Not for the whole session: Playwright holds an event loop, which would break asyncio.run."""
    with open_browser() as opened:
        yield opened


@pytest.fixture
def open_console(browser):
    with ExitStack() as stack:
        yield lambda service, **options: stack.enter_context(Console(browser, service, **options))


@pytest.fixture
def console(open_console, service):
    return open_console(service)
