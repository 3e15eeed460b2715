import pytest
from playwright.sync_api import expect, sync_playwright

from support import programs
from support.service import PATIENCE

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=programs.chromium(), args=QUIET)


@pytest.fixture
def page(browser):
    """Fails its test if a script throws, or the page tries what its content policy forbids."""
    faults = []
    with browser.new_context(has_touch=True, locale="en-US") as context:
        context.set_default_timeout(PATIENCE * 1000)
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda m: "Content Security" in m.text and faults.append(m.text))
        yield page
    assert faults == []


@pytest.fixture
def database():
    """The pages that need no worker are tested on SQLite. Parametrize this for Postgres."""
    return "sqlite"
