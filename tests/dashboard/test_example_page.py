"""examples/web in real Chromium, on another origin than the API."""

import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect

from reelq.jobs.auth import keys
from support.api import bearer
from support.servers import free_port
from support.service import HELD, until

BACKEND = Path(__file__).parents[2] / "examples/web/backend.py"
# A held job needs more steps than the page asks for.
MORE_STEPS = """
    const stringify = JSON.stringify;
    JSON.stringify = (it) => stringify(it?.prompt ? {...it, num_inference_steps: 40} : it);
"""


@pytest.mark.slow
@pytest.mark.parametrize("deployment", ["cluster"])
def test_the_page_submits_shows_progress_through_a_restart_and_plays(new_site, deployment, page):
    port = free_port()
    origin = f"http://localhost:{port}"
    site = new_site(deployment)
    api = site.api().ready()
    key = keys.create(site.db, "shop")[1]
    site.http.headers.update(bearer(key))
    env = site.env | {"REELQ_URL": site.url, "REELQ_API_KEY": key}
    command = [sys.executable, BACKEND, "--port", str(port)]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as backend:
        try:
            backend.stdout.readline()
            page.add_init_script(MORE_STEPS)
            page.goto(origin)
            status, generate = page.get_by_role("status"), page.get_by_role("button")
            page.get_by_label("Prompt").fill(HELD["prompt"])
            generate.click()
            expect(status).to_contain_text(f"REELQ_CORS_ORIGINS lacks {origin}")

            api.stop()
            api = site.api(cors_origins=origin).ready()
            generate.dblclick()
            expect(status).to_contain_text("number 1 in line")
            api.kill()
            site.worker().ready()
            api = site.api(cors_origins=origin).ready()
            expect(page.locator("progress")).not_to_have_js_property("value", 0)
            [job] = site.http.get("/jobs").json()["data"]
            site.release(job)
            until(lambda: page.evaluate("document.querySelector('video').currentTime > 0"))
        finally:
            backend.kill()
    poster = httpx.get(page.locator("video").get_attribute("poster"), trust_env=False)
    assert poster.headers["Content-Type"] == "image/jpeg"
    assert "rqt_" not in site.logs() and key not in site.logs()
