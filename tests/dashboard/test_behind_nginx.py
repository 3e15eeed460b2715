"""The client and the pages behind a real nginx, under a prefix and across a restart of the API."""

import re
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import pytest
from playwright.sync_api import expect

from reelq.client import ApiError, Client
from support.samples import image
from support.servers import Nginx, free_port
from support.service import until

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
LARGE_PICTURE = image(np.random.default_rng(0).integers(0, 256, (700, 700, 3), np.uint8))


@pytest.fixture
def site(new_site):
    return new_site("cluster")


@pytest.fixture
def public_url(site):
    with Nginx(f"location /reelq/ {{ proxy_pass {site.url}/; }}") as nginx:
        yield f"{nginx.url}/reelq"


def test_the_client_and_the_pages_work_with_its_defaults(site, public_url, page):
    site.api(public_url=public_url).ready()
    with Client(public_url) as client:
        prompts = [{"prompt": {"subjects": f"{row} " + "words " * 800}} for row in range(400)]
        assert client.batches.submit("long", prompts).added == 400
        with pytest.raises(ApiError, match="client_max_body_size"):
            client.upload(LARGE_PICTURE)
    answer = httpx.post(f"{public_url}/jobs", json={"prompt": "A ball"}, trust_env=False)
    job_id = answer.json()["id"]
    assert answer.headers["Location"] == f"/reelq/jobs/{job_id}"

    page.goto(f"{public_url}/docs")
    expect(page.get_by_text("/jobs/{job_id}/cancel")).to_be_visible()
    for start in "/", "/dashboard/":
        page.goto(public_url + start)
        assert page.url.startswith(f"{public_url}/dashboard")
    page.goto(f"{public_url}/dashboard#/jobs/{job_id}")
    expect(page.get_by_text("A ball").first).to_be_visible()


def test_the_guides_configuration_takes_a_large_upload(site):
    (location,) = re.findall(r"```nginx(.*?)```", (ROOT / "docs/guides/proxy.md").read_text(), re.S)
    site.api().ready()
    location = location.replace("http://127.0.0.1:8000", site.url)
    with Nginx(location) as nginx, Client(f"{nginx.url}/reelq") as client:
        assert client.upload(LARGE_PICTURE).startswith("image_")


def test_the_example_page_follows_its_job_through_a_502(site, public_url, page):
    port, tries = free_port(), []
    settings = dict(public_url=public_url, cors_origins=f"http://localhost:{port}")
    api = site.api(**settings).ready()
    command = [sys.executable, ROOT / "examples/web/backend.py", "--port", str(port)]
    env = site.env | {"REELQ_URL": public_url}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as backend:
        try:
            backend.stdout.readline()
            page.goto(f"http://localhost:{port}")
            page.get_by_role("button").click()
            expect(page.get_by_role("status")).to_contain_text("in line")
            page.on("request", lambda request: tries.append(request.url))
            api.kill()
            until(lambda: page.evaluate("1") and len(tries) > 1, "two tries that get a 502")
            site.api(**settings).ready()
            (job,) = site.http.get("/jobs").json()["data"]
            site.http.post(f"/jobs/{job['id']}/cancel").raise_for_status()
            expect(page.get_by_role("status")).to_contain_text("cancelled")
        finally:
            backend.kill()
