"""What the pages hold can be read and found again, on a phone too."""

import pytest
from playwright.sync_api import expect

from reelq.spec.job import Tenant
from support.batches import Bench, rows
from support.pages import (
    PHONE,
    fill,
    follow,
    generate,
    keep_alive,
    on_both_databases,
    status,
    visit,
)
from support.service import QUICK

pytestmark = pytest.mark.slow

# Lists the texts whose contrast with their background is under WCAG's 4.5.
FAINT_TEXTS = """() => {
  const pen = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const luminance = (...layers) => {
    for (pen.fillStyle of layers) pen.fillRect(0, 0, 1, 1);
    const linear = (c) => (c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4);
    const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map((c) => linear(c / 255));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = (each) =>
    each ? [...behind(each.parentElement), getComputedStyle(each).backgroundColor] : [];
  return [...document.querySelectorAll("#app :not(svg *)")].flatMap((each) => {
    if (![...each.childNodes].some((node) => node.nodeValue?.trim())) return [];
    const ratio = luminance(...behind(each)) / luminance(getComputedStyle(each).color);
    return Math.max(ratio, 1 / ratio) < 4.5 ? [each.textContent] : [];
  });
}"""


def test_going_back_returns_to_the_filters_the_page_the_place_and_the_prompt(page, queue, served):
    Bench(queue, Tenant("ann")).add(rows(55))
    visit(page, served, "try")
    fill(page, {"prompt": "Half a thought"})
    visit(page, served, "jobs?tenant=ann")
    first = page.locator(".row .lines").first
    pages = []
    for name in ("Next page", "Next page", "Previous page"):
        pages.append(first.inner_text())
        follow(page, name)
        expect(first).not_to_have_text(pages[-1])
    expect(first).to_have_text(pages[1])

    row = page.locator(".row").nth(20)
    for go_back in (page.go_back, lambda: follow(page, "← Jobs")):
        row.scroll_into_view_if_needed()
        address, scrolled = page.url, page.evaluate("scrollY")
        row.click()
        expect(page.locator("dl")).to_be_visible()
        assert page.evaluate("scrollY") == 0 < scrolled
        go_back()
        expect(first).to_have_text(pages[1])
        assert (page.url, page.evaluate("scrollY")) == (address, scrolled)
    follow(page, "Try a prompt")
    expect(page.get_by_label("Prompt", exact=True)).to_have_value("Half a thought")


@on_both_databases
def test_a_failure_code_leads_to_its_own_jobs_and_terms_are_explained(page, queue, served):
    bench, prompt = Bench(queue), "A robot with a prompt that is too long for its place " * 4
    bench.add(rows(4, prompt=prompt))
    bench.run("out_of_memory", "ranks_lost", "frozen", "ok")
    queue.service.delete(bench.rows()[3].job_id, None)
    visit(page, served, "overview")
    expect(page.locator(".card footer")).to_contain_text("Decode and encode run at the same time")
    page.locator("tr", has_text="ranks_lost").get_by_role("link").click()
    expect(page.locator(".row .state small")).to_have_text(["ranks_lost"])

    follow(page, "Overview")
    page.get_by_title(prompt).click()
    expect(page.locator(".columns .notice").first).to_have_text("Frozen: Nothing moves in the clip")
    follow(page, "b"), follow(page, "Deleted")
    expect(page.locator(".take header code")).to_have_text(["3"])


def test_on_a_phone_figures_tips_and_a_new_job_come_into_view(page, queue, served):
    bench = Bench(queue, Tenant("a-tenant-with-a-very-long-name" * 2))
    bench.add(rows(1)), bench.run("ok")
    page.set_viewport_size(PHONE)
    visit(page, served, "overview")
    usage = page.locator(".card", has=page.get_by_role("heading", name="Usage"))
    usage.evaluate("card => card.scrollIntoView()")
    expect(usage.get_by_role("columnheader", name="Succeeded")).to_be_in_viewport(ratio=1)
    assert "gradient" in usage.locator("div.scrolls").evaluate(
        "e => getComputedStyle(e).background"
    )

    usage.locator("div.scrolls").evaluate("table => table.scrollTo(9999, 0)")
    for cell in usage.locator("th").first, usage.locator("th").last:
        expect(cell).to_be_in_viewport(ratio=0.99)
    page.route("**/admin/stats?*group_by=pool*", lambda route: None)
    follow(page, "Pool")
    expect(usage.locator(".loading")).to_be_visible()

    page.locator(".chart").first.tap(position={"x": 155, "y": 80})
    expect(page.locator(".tip")).to_contain_text("Succeeded")
    expect(page.locator(".tip")).to_be_in_viewport(ratio=1)
    page.locator("h1").tap()
    expect(page.locator(".tip")).to_have_count(0)

    follow(page, "Try a prompt")
    generate(page, QUICK)
    expect(status(page)).to_have_text("Queued")
    expect(page.locator(".screen")).to_be_in_viewport(ratio=0.9)
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_has_enough_contrast(page, queue, served, scheme):
    bench = Bench(queue)
    bench.add(rows(5)), bench.run("ok", "frozen", "ranks_lost")
    queue.join("spare", state="idle"), keep_alive(queue)
    page.emulate_media(color_scheme=scheme)
    shown = {"overview": "ranks_lost", "jobs": "Frozen", "batches/b": "Reject", "workers": "Idle"}
    for place, text in (shown | {"try": "With sound"}).items():
        visit(page, served, place)
        expect(page.locator("main")).to_contain_text(text)
        assert page.evaluate(FAINT_TEXTS) == [], place
