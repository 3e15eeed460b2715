"""The dashboard in real Chromium, on real servers."""

import re

import pytest
from playwright.sync_api import expect

from reelq.jobs.auth import keys
from reelq.jobs.fleet import replicas
from support.actions import pixels, request_for
from support.api import serving
from support.elastic import ElasticNode
from support.pages import (
    MARKUP,
    PHONE,
    PLAYS,
    click,
    comes_true,
    embedded,
    generate,
    sign_in,
    status,
    visit,
)
from support.samples import image
from support.service import HELD, QUICK

pytestmark = pytest.mark.slow


def test_a_prompt_from_the_form_becomes_a_clip_that_plays(page, live):
    scripts = []
    page.on(
        "request", lambda r: r.resource_type not in ("media", "image") and scripts.append(r.url)
    )
    page.goto(live.url)
    page.get_by_role("link", name="Try a prompt").first.click()
    generate(page, QUICK | dict(size="33x33"))
    expect(page.get_by_role("alert")).to_contain_text("multiples of 16")
    generate(page, dict(size="64x64", num_frames=25, seed=2**63 - 1))
    comes_true(page, PLAYS)

    page.get_by_role("link", name="Details").click()
    expect(page.locator("dl")).to_contain_text(str(2**63 - 1))
    expect(page.locator(".stages")).to_contain_text("Denoise")
    expect(page.locator("td .badge")).to_have_text("Succeeded")
    comes_true(page, PLAYS)
    source = page.locator(".screen video").get_attribute("src")
    for _ in range(3):
        with page.expect_response(lambda answer: "/jobs/job_" in answer.url):
            pass
    assert page.locator(".screen video").get_attribute("src") == source  # Polls do not restart it.

    page.get_by_role("link", name="Overview").click()
    expect(page.locator("svg[aria-label=Jobs] rect.succeeded").first).to_be_visible()
    expect(page.locator("svg[aria-label=Latency] path.running").first).to_have_attribute(
        "d", re.compile(r"^M[0-9.]+ [0-9.]+h0")
    )
    comes_true(page, "document.querySelector('.poster img')?.naturalWidth === 64")
    page.locator(".poster").first.hover()
    comes_true(page, "document.querySelector('.poster video')?.currentTime > 0")
    assert all(url.startswith((live.url, "data:")) for url in scripts)


@pytest.mark.parametrize("deployment", ["cluster"])  # There the files are on another origin.
def test_a_jobs_actions_are_plotted_and_follow_its_clip(page, live):
    start = live.http.post("/uploads", files={"file": image(pixels(1, 48, 32)[0])}).json()["id"]
    action = [[step / 4, 0.5] for step in range(4)]
    request = request_for(
        "forward_dynamics", input=start, domain_name="pusht", action=action, fps=4
    )
    visit(page, live, f"jobs/{live.submit(request)['id']}")
    expect(page.locator(".trace small")).to_have_text(["0 to 0.75", "0.5 to 0.5"])
    comes_true(page, PLAYS)
    page.locator(".screen video").evaluate("video => { video.pause(); video.currentTime = 0.6 }")
    expect(page.locator(".trace b")).to_have_text(["0.5", "0.5"])


@embedded
def test_a_job_is_watched_cancelled_and_retried(page, live):
    visit(page, live, "try")
    generate(page, HELD)
    expect(page.locator(".screen")).to_contain_text(re.compile(r"Step [1-9]\d* of 40"))
    seen = page.locator(".screen .steps").inner_text()
    expect(page.locator(".screen .steps")).not_to_have_text(seen)

    page.get_by_role("link", name="Workers").click()
    expect(page.locator(".replica")).to_contain_text(re.compile(r"Step \d+ of 40"))
    click(page, "Drain")
    try:
        expect(status(page)).to_have_text("Draining")
        page.locator(".replica a").click()
        click(page, "Cancel")
        expect(status(page)).to_have_text("Cancelled")
        first = page.locator("h1").inner_text()
        assert live.get({"id": first})["status"] == "cancelled"
        click(page, "Retry")
        expect(page.locator(".screen")).to_contain_text("Position 1 in the queue")
        assert page.locator("h1").inner_text() != first
        click(page, "Cancel")
        expect(status(page)).to_have_text("Cancelled")
        page.get_by_role("link", name="Workers").click()
        click(page, "Resume")
        expect(page.get_by_role("button", name="Drain")).to_be_visible()
    finally:
        live.http.post("/admin/workers/embedded/resume")


@embedded
def test_users_text_stays_text_everywhere(page, live, receiver):
    texts = dict(prompt=MARKUP, negative_prompt=MARKUP, metadata={MARKUP: MARKUP})
    job = live.succeeded(live.submit(**texts, webhook_url=f"{receiver.url}?<b/id=injected>"))
    live.http.post("/batches", json={"name": "markup"})
    live.http.post("/batches/markup/rows", json={"rows": [QUICK | texts | {"id": MARKUP}]})
    live.http.post("/batches/markup/close")
    for place in (
        f"jobs/{job['id']}",
        "jobs",
        "batches/markup",
        "overview",
        f"try?job={job['id']}",
    ):
        visit(page, live, place)
        expect(page.locator("main")).to_contain_text("Details" if "try" in place else MARKUP)
        assert page.locator("#injected, main script, img[src=x]").count() == 0
        assert page.title() != "taken"
    visit(page, live, f"jobs/{job['id']}")
    expect(page.locator("pre").first).to_have_text(MARKUP)
    expect(page.get_by_role("row").last).to_contain_text("Delivered")
    expect(page.get_by_role("row").last).to_contain_text("<b/id=injected>")


@embedded
def test_filters_narrow_the_list_and_an_image_shows(page, live):
    live.succeeded(live.submit(prompt="A still life", num_frames=1, priority="interactive"))
    live.succeeded(live.submit(prompt="A later clip"))
    visit(page, live, "jobs")
    expect(page.locator(".row").first).to_contain_text("A later clip")
    page.get_by_label("Priority").select_option("interactive")
    expect(page.locator(".row").first).to_contain_text("A still life")
    comes_true(page, "document.querySelector('.row img')?.naturalWidth === 32")
    page.get_by_label("Pool").press_sequentially("nobody", delay=400)  # through several polls
    page.keyboard.press("Enter")
    expect(page.get_by_text("No job matches")).to_be_visible()
    assert page.url.endswith("priority=interactive&pool=nobody")


def test_signing_in_to_an_empty_service_steering_a_batch_and_an_outage(page, new_site):
    site = new_site("embedded")
    site.migrate()
    admin, user = (keys.create(site.db, name, admin=name == "ops")[1] for name in ("ops", "ann"))
    api = site.api().ready()
    page.set_viewport_size(PHONE)
    visit(page, site, "overview")
    for key, answer in {" ": "Enter your key", "wrong": "not know", "worse": "2 times"}.items():
        sign_in(page, key)
        expect(page.get_by_role("alert")).to_contain_text(answer)
    sign_in(page, admin)
    expect(page.locator("h1")).to_have_text("Overview")
    empty = dict(overview="No clips yet", jobs="No jobs yet", batches="No batches yet")
    for place, text in (empty | {"workers": "No worker is running", "try": "will wait"}).items():
        visit(page, site, place)
        expect(page.locator("main")).to_contain_text(text)
        assert page.evaluate("document.documentElement.scrollWidth") == 360, place

    site.http.headers["Authorization"] = f"Bearer {user}"
    site.http.post("/batches", json={"name": "drive"})
    site.http.post("/batches/drive/rows", json={"rows": [QUICK | {"id": n} for n in range(3)]})
    page.reload()
    visit(page, site, "batches")
    page.get_by_role("link", name="drive").click()
    page.on("dialog", lambda dialog: dialog.accept())
    for action, after in dict(Pause="Paused", Resume="Running", Cancel="Cancelled").items():
        click(page, action)
        expect(status(page)).to_have_text(after)
    click(page, "Retry")
    expect(page.locator(".legend")).to_have_text("3 queued")

    api.stop()
    click(page, "Pause")
    expect(page.locator(".refusal")).to_contain_text("does not answer")
    page.mouse.wheel(0, 2000)
    comes_true(page, "scrollY > 200")
    expect(page.locator("main > .trouble")).to_be_in_viewport(ratio=1)
    site.api().ready()
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_lost_worker_is_shown_and_its_waiting_pool_is_named_on_every_page(page, queue):
    queue.join("node1"), queue.submit()
    replicas.mark_lost(queue.db, "node1", MARKUP)
    with serving(queue.service) as http:
        page.goto(f"{http.base_url}/dashboard")
        for place in ("Overview", "Jobs", "Batches", "Try a prompt", "Workers"):
            page.get_by_label("Sections").get_by_role("link", name=place).click()
            expect(page.locator("h1")).to_have_text(place)
            expect(page.locator(".notice.lost")).to_contain_text("node1")
            expect(page.locator(".unserved")).to_contain_text(
                "pool default, and its workers are lost"
            )
        expect(status(page)).to_have_text("Lost")
        expect(page.locator(".card").first).to_contain_text(MARKUP)
        click(page, "Forget")
        expect(page.locator(".unserved code")).to_have_text("reelq worker MODEL --pool default")
        queue.join("node2")
        expect(page.locator(".unserved")).to_have_count(0)


def test_the_replicas_of_a_team_are_shown_with_their_job(page, queue):
    node = ElasticNode(queue)
    node.measure(180, 92, 95)
    node.occupy([0])
    job = queue.submit(priority="interactive")
    node.claim(3)
    with serving(queue.service) as http:
        page.goto(f"{http.base_url}/dashboard#/workers")
        expect(page.locator(".joined header span:first-child")).to_have_text(
            ["Replica 2", "Replica 3"]
        )
        expect(page.locator(".team")).to_have_text([f"Team of 2–3 · {job.id}"] * 2)  # noqa: RUF001


@embedded
def test_a_lossless_clip_plays_from_its_preview(page, live):
    visit(page, live, f"jobs/{live.succeeded(live.submit(lossless=True))['id']}")
    comes_true(page, PLAYS)
    assert ".preview-" in page.locator(".screen video").get_attribute("src")
