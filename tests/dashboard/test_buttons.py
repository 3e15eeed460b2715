"""Each button and field does what its user meant, once."""

import hashlib

import pytest
from playwright.sync_api import expect

from support.batches import Bench, rows
from support.pages import (
    PLAYS,
    click,
    comes_true,
    follow,
    generate,
    keep_alive,
    on_both_databases,
    status,
    visit,
)
from support.receiver import reply
from support.samples import sound_of
from support.service import QUICK

pytestmark = pytest.mark.slow


def test_a_clip_with_sound_plays_and_downloads_under_its_jobs_name(page, live, deployment):
    visit(page, live, "try")
    page.get_by_label("With sound").check()
    generate(page, QUICK | dict(size="128\N{MULTIPLICATION SIGN}128", num_frames=25))
    comes_true(page, f"{PLAYS} && document.querySelector('video').webkitAudioDecodedByteCount > 0")
    video = page.locator(".screen video")
    assert video.evaluate("video => [video.muted, video.videoWidth]") == [False, 128]
    assert video.get_attribute("src").startswith(live.url) == (deployment == "embedded")

    with page.expect_download() as download:
        follow(page, "Download")
    job, clip = live.get({"id": page.url.rpartition("=")[2]}), download.value.path().read_bytes()
    assert download.value.suggested_filename == f"{job['id']}.mp4"
    assert download.value.url.startswith(live.url) == (deployment == "embedded")
    assert hashlib.sha256(clip).hexdigest() == job["output"]["sha256"]
    assert sound_of(clip).any()

    still = live.succeeded(live.submit(num_frames=1))
    visit(page, live, f"jobs/{still['id']}")
    expect(page.locator("h1")).to_have_text(still["id"])
    with page.expect_download() as download:
        follow(page, "Download")
    assert download.value.suggested_filename == f"{still['id']}.png"


@pytest.mark.parametrize(("first", "second"), [("Cancel", "Retry"), ("Drain", "Resume")])
def test_a_double_click_is_one_action(page, queue, served, first, second):
    queue.join(), keep_alive(queue)
    visit(page, served, f"jobs/{queue.submit().id}" if first == "Cancel" else "workers")
    posts = []
    page.on("request", lambda request: request.method == "POST" and posts.append(request.url))
    click(page, first)
    button = page.get_by_role("button", name=second)
    expect(button).to_be_enabled()  # This is the slowest of double clicks.
    button.hover()
    page.mouse.down(click_count=2), page.mouse.up(click_count=2)
    for _ in range(2):
        page.wait_for_event("requestfinished")
    assert [url.rpartition("/")[2] for url in posts] == [first.lower()]


@on_both_databases
def test_a_retry_that_was_cancelled_does_not_block_the_next(page, queue, served):
    first = queue.submit().id
    visit(page, served, f"jobs/{first}")
    click(page, "Cancel"), click(page, "Retry")
    expect(status(page)).to_have_text("Queued")
    second = page.locator("h1").inner_text()
    click(page, "Cancel")
    expect(status(page)).to_have_text("Cancelled")
    follow(page, first)
    expect(page.locator("dd a")).to_have_text([second])
    follow(page, "See its retry"), click(page, "Retry")
    expect(status(page)).to_have_text("Queued")
    assert page.locator("h1").inner_text() not in (first, second)


def test_a_rows_job_names_its_row_and_is_retried_from_its_batch(page, queue, served):
    bench = Bench(queue)
    bench.add([row | {"id": "left/7", "output_index": 2} for row in rows(1)])
    visit(page, served, f"jobs/{bench.rows()[0].job_id}")
    expect(page.locator("dl")).to_contain_text("BatchbRowleft/7, output 2")
    follow(page, "left/7"), follow(page, "Output 2")
    expect(page.locator("dl")).to_be_visible()
    first = page.url
    click(page, "Cancel")
    to_batch = page.get_by_role("link", name="Retry from its batch")
    to_batch.hover()
    page.mouse.down(click_count=2), page.mouse.up(click_count=2)
    expect(page.locator(".notice.cancelled")).to_contain_text("on request")
    assert page.url == first
    to_batch.click(), click(page, "Pause"), click(page, "Retry")
    expect(page.locator(".legend")).to_have_text("1 queued")
    expect(page.locator(".notice.retried")).to_contain_text("1 row again. The batch is paused")

    follow(page, "Its jobs")
    expect(page.locator(".row .badge")).to_have_text(["Paused", "Cancelled", "Retried"])
    page.goto(first)
    expect(page.locator("dl")).to_contain_text(f"output 2Retried as{bench.rows()[0].job_id}")
    expect(page.locator("header .button")).to_have_text("See its retry")


def test_the_focus_stays_where_cancel_was(page, queue, served):
    visit(page, served, f"jobs/{queue.submit().id}")
    page.get_by_role("button", name="Cancel").press("Enter")
    retry = page.get_by_role("button", name="Retry")
    expect(retry).to_be_visible()
    page.keyboard.press("Tab")
    expect(retry).to_be_focused()


def test_typing_in_a_filter_loses_neither_the_next_click_nor_the_focus(page, queue, served):
    queue.submit("ann"), queue.service.cancel(queue.submit("ann").id, None), queue.submit("bob")
    visit(page, served, "jobs")
    page.get_by_label("Tenant").select_option("ann")
    expect(page.locator(".row")).to_have_count(2)
    page.get_by_label("Go to job id").fill("job_06")
    page.get_by_label("Pool").fill("default")
    follow(page, "Queued")
    expect(page.locator(".row")).to_have_count(1)
    assert page.url.endswith("#/jobs?tenant=ann&status=queued&pool=default")

    page.get_by_label("Pool").fill("night")
    page.keyboard.press("Tab")
    expect(page.get_by_text("No job matches")).to_be_visible()
    expect(page.get_by_label("Batch", exact=True)).to_be_focused()
    page.go_back()
    expect(page.get_by_label("Pool")).to_have_value("default")


@on_both_databases
def test_generating_again_after_a_lost_answer_makes_no_second_job(page, queue, served):
    page.route("**/jobs", lambda route: (route.fetch(), route.abort()), times=1)
    visit(page, served, "try")
    with page.expect_event("requestfailed", lambda request: request.method == "POST"):
        generate(page, QUICK)
    click(page, "Generate")
    expect(status(page)).to_have_text("Queued")
    assert len(queue.sql("SELECT id FROM jobs")) == 1

    with page.expect_response(lambda answer: answer.request.method == "POST"):
        click(page, "Generate")  # Once it is answered, the same request asks for another clip.
    assert len(queue.sql("SELECT id FROM jobs")) == 2


def test_webhooks_show_every_try_and_the_next_but_no_password(page, queue, served, receiver):
    receiver.answer = lambda received: reply(500)
    url = receiver.url.replace("//", "//ann:se@cret@")
    job = queue.service.cancel(queue.submit(webhook_url=url).id, None)
    bench = Bench(queue, webhook_url=url)
    bench.add(rows(1)), bench.run("ok"), bench.do("close")
    for place, event in {f"jobs/{job.id}": "job.cancelled", "batches/b": "batch.completed"}.items():
        visit(page, served, place)
        cells = page.locator("tr", has_text=event).locator("td")
        expect(cells.nth(1)).to_contain_text("//ann:•••@127.0.0.1")
        expect(cells.nth(2)).to_contain_text("answered 500")
        click(page, "Send again")
        expect(cells.nth(2).locator("span").nth(1)).to_contain_text("answered 500")
        expect(cells.nth(3)).to_contain_text(":")
        assert "cret" not in page.content()
