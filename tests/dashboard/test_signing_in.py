"""Each key gets the pages and buttons that it can use, and nothing of the user before it."""

import pytest
from playwright.sync_api import expect

from reelq.jobs.auth import keys
from reelq.spec.job import Tenant
from support.api import bearer
from support.batches import Bench, rows
from support.pages import click, fill, follow, generate, keep_alive, sign_in, status, visit
from support.service import QUICK

pytestmark = pytest.mark.slow


def sections(page):
    return page.get_by_label("Sections").get_by_role("link")


def test_a_tenant_tries_a_prompt_within_its_limits_and_leaves_nothing_behind(page, queue, served):
    ann, secret = keys.create(queue.db, "ann", max_priority="normal")
    token = served.post(
        "/tokens", json={"max_jobs": 1, "max_gpu_seconds": 1}, headers=bearer(secret)
    ).json()["token"]
    visit(page, served, "workers")
    sign_in(page, token)
    expect(page.get_by_role("alert")).to_contain_text("This needs a key")
    sign_in(page, secret)
    expect(page.locator(".caller")).to_have_text("ann tenant key")
    expect(page.locator("main .notice")).to_have_text("Workers needs an admin key.")
    expect(sections(page)).to_have_text(["Batches", "Jobs", "Try a prompt"])

    follow(page, "Try a prompt"), generate(page, QUICK)
    expect(status(page)).to_have_text("Queued")
    follow(page, "Jobs")
    expect(page.locator(".row")).to_contain_text("normal")
    expect(page.locator(".unserved")).to_have_text(
        "Jobs are waiting in pool default, and it has no worker."
    )

    follow(page, "Try a prompt"), fill(page, {"prompt": "Ann's secret"})
    served.headers.update(bearer(keys.create(queue.db, "ops", admin=True)[1]))
    served.post("/admin/keys/revoke", json={"key": ann.id})
    sign_in(page, keys.create(queue.db, "bob")[1])
    expect(page.locator(".screen")).to_have_text("Your clip plays here")
    expect(page.get_by_label("Prompt", exact=True)).to_have_value("")


def test_a_read_only_key_is_offered_nothing_that_changes_anything(page, queue, served):
    bench = Bench(queue, Tenant("ann"))
    bench.add(rows(3)), bench.run("ok", "ranks_lost"), keep_alive(queue)
    _, failed, waiting = (row.job_id for row in bench.rows())
    visit(page, served, "overview")
    sign_in(page, keys.create(queue.db, "ops", admin=True, read_only=True)[1])
    expect(page.locator(".caller")).to_have_text("ops read-only admin key")
    expect(sections(page)).to_have_text(["Overview", "Jobs", "Batches", "Workers"])
    shown = {
        "workers": "Replica 0",
        f"jobs/{waiting}": "2, output 0",
        f"jobs/{failed}": "1, output 0",
        "batches/b?tenant=ann": "Output 0",
    }
    for place, text in shown.items():
        visit(page, served, place)
        expect(page.locator("main")).to_contain_text(text)
        assert page.locator("main :is(button, .button:text('Retry'))").count() == 0, place
    page.locator(".clip .poster").click()
    page.keyboard.press("x")
    assert page.locator(".marks .badge").count() == 0


def test_a_retry_that_the_tenants_limit_cuts_short_says_so(page, queue, served):
    bench = Bench(queue, Tenant("ann"))
    bench.add(rows(4)), bench.do("close"), bench.run("ok", *["ranks_lost"] * 3)
    visit(page, served, "batches/b")
    sign_in(page, keys.create(queue.db, "ann", max_queued=1)[1])
    expect(status(page)).to_have_text("Partly made")
    click(page, "Retry")
    expect(page.locator(".notice.retried")).to_contain_text("Queued 1 row again")
    expect(page.locator(".notice.retried")).to_contain_text("no room for 2 more")
