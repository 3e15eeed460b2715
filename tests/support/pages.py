"""What a user does on the dashboard's pages, in Playwright."""

import pytest

from .service import PATIENCE

MARKUP = (
    "<img src=x onerror=\"document.title='taken'\"><script>document.title='taken'</script>"
    "</pre></textarea><b id=injected>&amp; ${1+1}"
)
PLAYS = "document.querySelector('.screen video')?.currentTime > 0"
PHONE = {"width": 360, "height": 700}

embedded = pytest.mark.parametrize("deployment", ["embedded"])
on_both_databases = pytest.mark.parametrize("database", ["sqlite", "postgres"])


def visit(page, server, place):
    """`server` is a site, or an HTTP client."""
    url = getattr(server, "http", server).base_url
    page.goto(f"{url}/dashboard#/{place}")


def click(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def follow(page, name):
    page.get_by_role("link", name=name, exact=True).first.click()


def sign_in(page, key):
    page.get_by_label("API key").fill(key)
    click(page, "Sign in")


def keep_alive(queue):
    """Keep the workers that a test has enrolled from falling silent."""
    later = "'2100-01-01 00:00:00'"
    queue.sql(f"UPDATE replicas SET seen_at = {later}, live_until = {later}")


def status(page):
    return page.locator(".tools .badge").first


def comes_true(page, condition):
    """`wait_for_function` would need eval, which the page forbids."""
    for _ in range(PATIENCE * 10):
        if page.evaluate(condition):
            return
        page.wait_for_timeout(100)
    pytest.fail(condition)


def fill(page, request):
    for name, value in request.items():
        page.locator(f"form [name='{name}']").fill(str(value))


def generate(page, request):
    fill(page, request)
    click(page, "Generate")
