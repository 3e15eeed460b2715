"""The pages claim nothing that is not so."""

import contextlib
import re
from datetime import datetime

import pytest
from playwright.sync_api import expect

from reelq.jobs.auth import keys
from reelq.jobs.fleet import replicas
from support.api import serving
from support.batches import Bench, rows
from support.pages import (
    PLAYS,
    click,
    comes_true,
    follow,
    keep_alive,
    on_both_databases,
    sign_in,
    status,
    visit,
)
from support.proxy import TcpProxy
from support.queues import Queue
from support.service import HELD, until

pytestmark = pytest.mark.slow


def test_the_death_of_a_pools_only_worker_is_announced(page, new_site):
    site = new_site("cluster", lease_seconds=4)
    api, spare = site.api(), site.worker("--name", "spare")
    doomed = site.worker("--name", "doomed", "--pool", "night")
    api.ready(), spare.ready(), doomed.ready()
    site.running(site.submit(HELD, pool="night"))
    waiting = site.submit(pool="night")
    visit(page, site, "workers")
    card = page.locator(".card", has_text="doomed")
    expect(card.locator(".replica .badge")).to_have_text("Busy")

    doomed.kill()
    expect(page.locator(".unserved")).to_contain_text("pool night, and its workers are lost")
    expect(card.locator(".badge")).to_have_text("Lost")
    expect(card.get_by_role("button")).to_have_text("Forget")
    expect(page.locator(".card", has_text="spare").get_by_role("button")).to_have_text("Drain")
    follow(page, "Overview")
    expect(page.locator(".notice.lost")).to_contain_text("1 worker lost: doomed")
    visit(page, site, f"jobs/{waiting['id']}")
    expect(page.locator(".columns .notice")).to_contain_text("no replica of pool night can take it")


@pytest.mark.parametrize("state", ["drained", "unwell"])
def test_a_worker_that_takes_no_jobs_is_announced_before_and_after_a_submission(
    page, queue, served, state
):
    replica = queue.join()
    keep_alive(queue)
    visit(page, served, "workers")
    if state == "drained":
        click(page, "Drain")
        expect(page.locator(".card footer")).to_contain_text("takes no jobs until it is resumed")
    else:
        replicas.report(queue.db, replica, "unwell"), keep_alive(queue)
    follow(page, "Try a prompt")
    expect(page.locator("form .notice")).to_contain_text("No worker is ready in pool default")
    queue.submit()
    for place in ("Try a prompt", "Overview"):
        follow(page, place)
        expect(page.locator(".unserved")).to_contain_text(f"are {state}")


@on_both_databases
def test_a_paused_batchs_jobs_are_paused_and_a_cancelled_one_has_made_nothing(page, queue, served):
    Bench(queue).add(rows(3))
    visit(page, served, "batches/b")
    click(page, "Pause")
    expect(status(page)).to_have_text("Paused")
    follow(page, "Its jobs")
    expect(page.locator(".row .badge")).to_have_text(["Paused"] * 3)
    expect(page.locator("main")).not_to_contain_text("Position")
    page.locator(".row").first.click()
    expect(page.locator(".screen")).to_have_text("Its batch is paused")

    follow(page, "b")
    expect(page.locator("h1")).to_have_text("b")
    page.on("dialog", lambda dialog: dialog.accept())
    click(page, "Cancel")
    expect(status(page)).to_have_text("Cancelled")
    expect(page.locator(".tile").first).to_have_text("Made0of 3 rows")
    follow(page, "Batches")
    expect(page.locator(".row")).to_contain_text("0 of 3 rows made")


def test_another_tab_shows_none_of_the_former_rows_while_the_api_is_slow(page, queue, served):
    queue.submit()
    visit(page, served, "jobs")
    expect(page.locator(".row")).to_have_count(1)
    held = []
    page.route("**/jobs?status=failed*", lambda route: held.append(route))
    follow(page, "Failed")
    until(lambda: page.wait_for_timeout(1) or held, "the request")  # Waiting runs the handler.
    expect(page.locator(".loading")).to_be_visible()
    assert page.locator(".row").count() == 0
    held[0].continue_()
    expect(page.get_by_text("No job matches")).to_be_visible()


def test_a_clip_that_fails_to_load_is_tried_again_and_a_deleted_job_is_gone(page, live):
    job = live.succeeded(live.submit())
    page.route("**/*.mp4?*", lambda route: route.abort())
    visit(page, live, f"jobs/{job['id']}")
    expect(page.locator(".screen")).to_contain_text("Trying again")
    page.unroute("**/*.mp4?*")
    comes_true(page, PLAYS)

    expect(page.get_by_role("link", name="Download")).to_be_visible()
    live.http.delete(f"/jobs/{job['id']}")
    expect(page.get_by_role("alert")).to_contain_text("There is no job")
    assert page.locator("main :is(.badge, .button, video)").count() == 0


@on_both_databases
def test_usage_counts_every_job_and_says_its_dates_and_its_price(page, new_queue):
    queue = new_queue(node_price=24)
    bench = Bench(queue)
    bench.add(rows(6))
    bench.run(*["ok"] * 4, "frozen", "frozen")
    queue.service.cancel(queue.submit().id, None)
    with serving(queue.service) as http:
        visit(page, http, "overview?window=7d")
        usage = page.locator(".card", has=page.get_by_role("heading", name="Usage"))
        cells = usage.locator("tr", has_text="default").locator("td")
        expect(cells.first).to_be_visible()
        found = dict(
            zip(usage.locator("th").all_inner_texts(), cells.all_inner_texts(), strict=True)
        )
        counts = {"Succeeded": "4", "Blank or frozen": "2", "Failed": "0", "Cancelled": "1"}
        assert found.items() >= counts.items()
        expect(page.locator(".tile").last).to_contain_text("at 24.00 a node-hour")

        since = datetime.fromisoformat(http.get("/admin/stats?window=7d").json()["since"])
        start = rf"From {since:%b} {since.day}, {since.year}, 12:00\sAM UTC until now"
        expect(page.locator(".period")).to_contain_text(re.compile(start))


def test_signing_in_while_the_database_is_down_names_no_host(page, postgres, tmp_path):
    with TcpProxy(postgres.port) as proxy:
        queue = Queue(tmp_path, proxy.url_for(postgres.create_database()))
        keys.create(queue.db, "ann")
        with contextlib.closing(queue.service), serving(queue.service) as http:
            visit(page, http, "jobs")
            expect(page.get_by_label("API key")).to_be_visible()
            proxy.server_close()
            for act in (lambda: sign_in(page, "a guess"), page.reload):
                act()
                expect(page.get_by_role("alert")).to_contain_text("The database does not answer")
                assert "127.0.0.1" not in page.locator("body").inner_text()


def test_preempted_jobs_silent_workers_and_empty_batches_are_called_so(page, queue, served):
    bench = Bench(queue)
    bench.add(rows(1)), bench.do("close")
    bulk = queue.claim(bench.replica)
    queue.submit(priority="interactive"), queue.claim(bench.replica)
    visit(page, served, f"jobs/{bulk.job.id}")
    expect(status(page)).to_have_text("Preempted")
    expect(page.locator(".screen")).not_to_contain_text("to go")

    keep_alive(queue), queue.sql("UPDATE replicas SET seen_at = '2000-01-01 00:00:00'")
    follow(page, "Workers")
    expect(page.locator(".badge")).to_have_text(["Silent", "Preempted"])
    expect(page.locator("main button")).to_have_count(0)

    bench.end(bulk, "ranks_lost")
    visit(page, served, "batches/b")
    expect(status(page)).to_have_text("Nothing made")
    expect(page.locator(".empty")).to_have_text("The batch has no clip to show.")


def test_a_part_that_cannot_be_read_says_so_until_it_can(page, queue, served, receiver):
    job = queue.submit(webhook_url=receiver.url)
    calls = re.compile("/links$|/webhooks/deliveries")
    page.route(calls, lambda route: route.abort())
    visit(page, served, f"jobs/{job.id}")
    expect(page.locator(".missing")).to_contain_text(["The links", "The webhooks"])
    page.unroute(calls)
    expect(page.locator(".missing")).to_have_count(0)
