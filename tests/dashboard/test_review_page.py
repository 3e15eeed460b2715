"""The review acts on what its user sees, and shows what the server has."""

import numpy as np
import pytest
from playwright.sync_api import expect

from reelq.jobs.auth import keys
from reelq.spec.job import Tenant
from reelq.spec.review import Scores
from support import samples
from support.api import serving
from support.batches import Bench, outputs, rows
from support.pages import PHONE, click, follow, sign_in, visit
from support.service import QUICK, until

pytestmark = pytest.mark.slow


@pytest.fixture
def database(deployment):
    return "postgres" if deployment == "cluster" else "sqlite"


@pytest.fixture
def review(page, new_queue, deployment, request, monkeypatch):
    """`review(rows)` makes the rows' clips as Ann's batch, and opens it with her key.

    The cluster has Postgres and S3.
    """
    settings = {}
    if deployment == "cluster":
        seaweed = request.getfixturevalue("seaweed")
        for name, value in seaweed.env.items():
            monkeypatch.setenv(name, value)
        settings["storage_url"] = seaweed.new_url()
    queue = new_queue(**settings)
    key = keys.create(queue.db, "ann")[1]

    def open_batch(batch_rows):
        bench = Bench(queue, Tenant("ann"))
        bench.add(batch_rows), bench.run(*["ok"] * len(batch_rows)), bench.do("close")
        visit(page, http, "batches/b")
        sign_in(page, key)
        expect(page.locator(".count")).to_have_text(f"{len(batch_rows)} clips")
        return bench

    with serving(queue.service) as http:
        yield open_batch


def press(page, *names):
    for name in names:
        page.keyboard.press(name)


def chosen(page):
    return page.locator(".clip[aria-current=true]")


def ids(page):
    return page.locator(".take header code")


def decisions(bench):
    return {(row.id, row.output_index): row.decision for row in bench.rows() if row.decision}


def stored(page, bench, expected):
    until(lambda: page.wait_for_timeout(20) or decisions(bench) == expected, expected)


def test_keys_act_only_on_a_clip_in_view_and_cross_pages(page, review):
    bench = review(sorted(outputs(10, 4), key=lambda row: row["output_index"] == 3))
    jobs = {(row.id, row.output_index): row.job_id for row in bench.rows()}
    page.set_viewport_size({"width": 1280, "height": 400})
    press(page, "x")  # This only brings the clip into view.
    expect(chosen(page).locator(".poster")).to_be_in_viewport(ratio=0.9)
    press(page, "ArrowRight", "x", "a", "ArrowDown", "Control+x", "x")
    expected = {("0", 1): "rejected", ("0", 2): "accepted", ("1", 0): "rejected"}
    stored(page, bench, expected)

    page.mouse.move(600, 200), page.mouse.wheel(0, 1000)
    expect(chosen(page)).not_to_have_attribute("data-job", jobs["1", 1])
    expect(chosen(page).locator(".poster")).to_be_in_viewport(ratio=0.49)
    link = page.locator(".clip a").nth(30)
    link.focus()
    expect(chosen(page)).to_have_attribute("data-job", jobs["7", 2])
    link.click()
    expect(page.locator("dl")).to_be_visible()
    page.go_back()
    expect(chosen(page)).to_have_attribute("data-job", jobs["7", 2])

    press(page, "x", "x")
    expect(ids(page)).to_have_text(["8", "9"])
    stored(page, bench, expected | {("7", 2): "rejected", ("7", 3): "rejected"})
    press(page, "ArrowLeft")
    expect(chosen(page)).to_have_attribute("data-job", jobs["7", 3])
    expect(chosen(page).locator(".poster")).to_be_in_viewport(ratio=0.9)

    follow(page, "Good")
    expect(page.locator(".count")).to_have_text("36 clips")
    page.route(
        "**/rows?*limit=32*grouped*",
        lambda route: "cursor" in route.request.url and route.fallback(),
    )
    page.get_by_role("button", name="Reject").nth(28).click()  # That is output 0 of the last row.
    expect(page.locator("[data-decision=rejected]")).to_have_count(1)
    follow(page, "Next page")
    expect(ids(page)).to_have_text(["9"])

    bench.do("score", Scores(clips=[{"job_id": jobs["5", n], "score": -n} for n in (1, 2)]))
    page.unroute_all(), follow(page, "Lowest first")
    order = [f"Output {number}" for number in (2, 1, 0, 3)]
    expect(page.locator(".take").first.locator(".clip a")).to_have_text(order)


def test_decisions_stay_listed_until_stored_and_fresh_rows_win(page, review):
    bench = review(rows(4))
    page.route("**/reject?*", lambda route: route.abort())
    page.locator(".clip .poster").first.click()
    press(page, "x", "x", "x", "a")
    unsent = [f"Output 0 of {number} was not rejected" for number in range(3)]
    expect(page.locator(".unsent")).to_contain_text(unsent)
    expect(page.locator(".marks")).to_have_text(["Not stored"] * 3 + ["Accepted"])
    page.on("dialog", lambda dialog: dialog.accept())
    follow(page, "Jobs"), page.reload()
    expect(page.locator(".unsent")).to_contain_text(unsent)
    page.unroute("**/reject?*")
    expect(page.locator(".unsent")).to_have_count(0)
    assert list(decisions(bench).values()) == ["rejected"] * 3 + ["accepted"]

    page.go_back()
    page.get_by_role("button", name="Accept").first.click()
    expect(page.locator(".marks").first).to_have_text("Accepted")
    bench.review("reject", "0"), bench.score(0.25)
    bench.queue.service.delete(bench.rows()[3].job_id, None)
    expect(page.locator(".marks")).to_have_text(["Rejected"] * 3)
    expect(page.locator(".clip").first).to_contain_text("score0.25 (model-labelled by a-judge)")


def test_filters_forgive_spelling_and_any_score_sorts(page, review):
    columns = [("red", "up", 1.0), ("red", "down", 2), ("blue", "R&D=up", 1.0), ("blue", "up", 2)]
    metadata = [dict(zip(("color", "way", "speed"), values, strict=True)) for values in columns]
    bench = review([row | {"metadata": own} for row, own in zip(rows(4), metadata, strict=True)])
    assert len({take.bounding_box()["y"] for take in page.locator(".take").all()}) == 1
    field = page.get_by_label("column=value")
    typed = {"Color = RED": "01", "color=red&way=up": "0", "blue": "23", " down & speed=2.0": "1"}
    for text, found in typed.items():
        field.fill(text), press(page, "Enter")
        expect(ids(page)).to_have_text(list(found))
        expect(page.locator(".count")).to_contain_text(f"{len(found)} clip")
    for text, cause in {
        "green": "its column",
        "colour=red": 'no row has a column "colour"',
    }.items():
        field.fill(text), press(page, "Enter")
        expect(page.get_by_role("alert")).to_contain_text(cause)
    field.clear(), press(page, "Enter")
    expect(ids(page)).to_have_count(4)
    follow(page, "speed=1")
    expect(ids(page)).to_have_text(["0", "2"])
    follow(page, "way=R&D=up")
    expect(ids(page)).to_have_text(["2"])
    field.clear(), press(page, "Escape")
    expect(ids(page)).to_have_count(4)
    expect(field).not_to_be_focused()

    bench.score(0.9, 0.1, 0.5)
    sharp = [{"id": number, "score": score} for number, score in enumerate([2, 4, 1, 3])]
    bench.do("score", Scores(name="sharp", clips=sharp))
    follow(page, "Lowest first")
    expect(ids(page)).to_have_text(list("1203"))
    follow(page, "sharp")
    expect(ids(page)).to_have_text(list("2031"))
    page.get_by_label("Score below").fill("3,5"), follow(page, "Highest first")
    expect(ids(page)).to_have_text(list("302"))


def are_in_step(take, count):
    times = take.locator("video").evaluate_all("all => all.map((video) => video.currentTime)")
    return len(times) == count and min(times) > 0.5 and max(times) - min(times) < 0.05


def stand_at(take, seconds):
    times = take.locator("video").evaluate_all("all => all.map((v) => v.paused && v.currentTime)")
    return times == pytest.approx([seconds] * len(times), abs=0.003)


def test_an_episodes_cameras_play_in_step_with_their_inputs_and_go_together(page, live):
    frames = [np.roll(samples.quarters(), 2 * shift, axis=1) for shift in range(17)]
    scene = live.http.post("/uploads", files={"file": samples.lossless(frames)}).json()["id"]
    request = QUICK | dict(input=scene, controls={"edge": {}}, num_frames=17, fps=10)
    cameras = [
        request | {"id": f"{episode}/{camera}", "group": episode}
        for camera in ("top", "wrist")
        for episode in ("first", "second")
    ]
    live.http.post("/batches", json={"name": "cameras"})
    assert live.http.post("/batches/cameras/rows", json={"rows": cameras}).is_success
    live.http.post("/batches/cameras/close")
    until(lambda: live.http.get("/batches/cameras").json()["completed_at"], "the batch")
    job = live.http.get("/batches/cameras/rows").json()["data"][0]["job"]

    visit(page, live, "batches/cameras")
    expect(ids(page)).to_have_text(["first", "second"])
    episode = page.locator(".take").first
    expect(episode.locator("figure")).to_contain_text(["Input", "Edge control", "fidelity"] * 2)
    expect(episode.locator(".warning")).to_have_text(job["warnings"] * 2)
    episode.locator(".clip .poster").first.click()
    until(lambda: are_in_step(episode, 6), "six videos in step")

    press(page, "w")
    expect(page.locator(".wipe")).to_have_text(["Input"] * 2, use_inner_text=True)
    until(lambda: are_in_step(episode, 4), "the wipes in step")
    press(page, "f")
    worst = (job["fidelity"]["worst_frame"] + 0.5) / 10
    until(lambda: stand_at(episode, worst), "the worst frame")

    press(page, "x")
    expect(page.locator(".marks .rejected")).to_have_count(2)
    expect(page.locator(".take").last.locator(".clip").first).to_have_attribute(
        "aria-current", "true"
    )
    assert live.http.get("/batches/cameras").json()["rejected"] == 2
    page.set_viewport_size(PHONE), click(page, "Side by side")
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    live.http.delete("/batches/cameras")
