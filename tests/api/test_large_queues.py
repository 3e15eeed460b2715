"""Pages of large jobs, and the limit of a tenant with a long queue."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from reelq.jobs.db import pages
from reelq.jobs.errors import QueueFull
from reelq.jobs.queue import intake
from reelq.spec.job import Tenant
from reelq.spec.request import parse_request
from support.api import http_to
from support.service import QUICK

PAGE_BYTES = 20_000


@pytest.fixture
def http(queue, monkeypatch):
    monkeypatch.setattr(pages, "PAGE_BYTES", PAGE_BYTES)
    return http_to(queue.service)


def pages_of(http, path, **query):
    while True:
        answer = http.get(path, params=query | {"limit": 100}).raise_for_status()
        yield answer
        page = answer.json()
        if not (page.get("next_cursor") or page.get("has_more")):
            return
        query |= (
            {"after": page["last_id"]} if "has_more" in page else {"cursor": page["next_cursor"]}
        )


def ids_in(answers):
    return [entry["id"] for answer in answers for entry in answer.json()["data"]]


def test_pages_of_large_jobs_are_short_and_miss_nothing(http):
    # Each of these takes a third to a half of a page.
    large = {"prompt": "€" * 1500}, {"metadata": {"a": "x" * 4000}}, {"negative_prompt": "x" * 8000}
    http.post("/batches", json={"name": "night"})
    rows = [QUICK | large[number % 3] | {"id": str(number)} for number in range(7)]
    http.post("/batches/night/rows", json={"rows": rows}).raise_for_status()
    by_row = list(pages_of(http, "/batches/night/rows"))
    assert ids_in(by_row) == [row["id"] for row in rows]
    jobs = [row["job"]["id"] for answer in by_row for row in answer.json()["data"]]
    for path, query in (("/jobs", {}), ("/jobs", {"status": "queued"}), ("/v1/videos", {})):
        answers = list(pages_of(http, path, **query))
        assert ids_in(answers) == sorted(jobs, reverse=True)
        assert len(answers) == len(by_row) == 4
        assert max(len(answer.content) for answer in answers + by_row) < PAGE_BYTES


def test_a_job_larger_than_a_page_comes_alone(http, queue):
    ids = [queue.submit(prompt="x" * 2 * PAGE_BYTES).id for _ in range(2)]
    assert [ids_in([answer]) for answer in pages_of(http, "/jobs")] == [[ids[1]], [ids[0]]]


def test_pages_of_large_deliveries_are_short_too(http, queue):
    for _ in range(12):
        job = queue.submit(webhook_url="http://hooks.invalid/".ljust(2000, "x"))
        queue.service.cancel(job.id, None)
    answers = list(pages_of(http, "/webhooks/deliveries"))
    assert (len(answers), len(set(ids_in(answers)))) == (2, 12)


def test_a_long_queue_is_held_to_its_limit_without_being_counted_each_time(queue, monkeypatch):
    monkeypatch.setattr(intake, "ALWAYS_COUNTED", 2)
    monkeypatch.setattr(intake, "COUNT_SECONDS", 3600)

    def submit(_=None):
        try:
            return queue.service.submit(parse_request(QUICK), Tenant("ann", max_queued=10)).id
        except QueueFull:
            return None

    oldest, *_ = (submit() for _ in range(4))
    queue.submit("ann")  # as another process would
    with ThreadPoolExecutor(8) as threads:
        assert sum(map(bool, threads.map(submit, range(20)))) == 5
    queue.service.cancel(oldest, None)
    assert submit() is None
    intake.COUNTS.clear()  # as when the count has grown old
    assert (bool(submit()), submit()) == (True, None)
