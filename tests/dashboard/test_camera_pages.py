"""The job's page and the review show a job's cameras together."""

import pytest
from playwright.sync_api import expect

from reelq.client import Client, Manifest
from support.drives import REAR, camera_bench, finish, write_drives
from support.pages import visit

pytestmark = pytest.mark.slow


def test_each_camera_has_its_name_caption_flag_and_score(page, queue, served, tmp_path):
    bench = camera_bench(queue)
    with Client(str(served.base_url)) as client, Manifest(write_drives(tmp_path)) as manifest:
        client.batches.submit("b", manifest)
        job = finish(queue, bench.replica, frozen=[REAR])
        client.batches.score("b", [{"id": "a", "camera": REAR, "score": 0.25}])

    visit(page, served, f"jobs/{job.id}")
    labels = ["front wide 120fov", "rear right 70fov · frozen"]
    expect(page.locator(".screen .names b")).to_have_text(labels)
    expect(page.locator(".captions pre")).to_have_text(["Rain", "A bus"])
    expect(page.locator(".captions a")).to_have_count(2)
    expect(page.locator(".input video")).to_have_count(2)

    visit(page, served, "batches/b")
    expect(page.locator(".clip .names b")).to_have_text([labels[0], f"{labels[1]} · score 0.25"])
    expect(page.locator(".take pre")).to_contain_text("rear right 70fov A bus")
    page.keyboard.press("w")
    expect(page.locator(".wipe video")).to_have_count(2)
