import os
import subprocess
import sys
from pathlib import Path

import pytest

from reelq.client import ApiError, Client, JobFailed, Unreachable
from support.receiver import Receiver, reply
from support.samples import image
from support.service import HELD, QUICK

embedded_only = pytest.mark.parametrize("deployment", ["embedded"])


@pytest.fixture
def url(live):
    return live.url


def pass_on(live, sent):
    """What the real server answers to a request that came to a stand-in."""
    headers = {name: value for name, value in sent.headers.items() if name != "host"}
    answer = live.http.request(sent.method, sent.path, content=sent.body, headers=headers)
    return reply(answer.status_code, answer.content)


@pytest.mark.parametrize(
    "deployment", ["embedded", pytest.param("cluster", marks=pytest.mark.slow)]
)
def test_a_job_is_submitted_followed_saved_and_deleted(live, client, tmp_path):
    seen = []
    job = client.wait(client.submit(**QUICK, metadata={"n": 1}), on_update=seen.append)
    assert (job.status, job.metadata, seen[-1]) == ("succeeded", {"n": 1}, job)
    assert next(client.jobs(status="succeeded")).id == job.id
    path = client.download(job.id, tmp_path / "clip.mp4")
    assert path.read_bytes() == live.download({"id": job.id})
    client.delete(job)
    with pytest.raises(ApiError) as refused:
        client.get(job)
    assert (refused.value.status, refused.value.code) == (404, "not_found")


@embedded_only
def test_a_wait_times_out_and_a_cancelled_job_leaves_no_file(client, tmp_path):
    job = client.submit(**HELD)
    with pytest.raises(TimeoutError, match=job.id):
        client.wait(job, timeout=0.05)
    assert client.cancel(job).status == "cancelled"
    with pytest.raises(JobFailed, match="cancelled"):
        client.download(job, tmp_path / "clip.mp4")
    assert list(tmp_path.iterdir()) == []


@embedded_only
def test_mistakes_are_told_at_once(client, receiver):
    with pytest.raises(ApiError, match="fps: NaN"):
        client.submit("a", fps=float("nan"))
    with pytest.raises(ApiError, match=r"no job"):
        client.get("a?b#c")
    receiver.answer = lambda _: b""
    with Client(receiver.url, retry_seconds=0) as mute, pytest.raises(Unreachable, match="--url"):
        mute.get("job")


@embedded_only
def test_a_submission_whose_answer_is_lost_makes_one_job(live, receiver):
    answers = iter([lambda _: b"", lambda whole: whole[:-10], lambda _: reply(503), bytes])
    receiver.answer = lambda sent: next(answers)(pass_on(live, sent))
    with Client(receiver.url) as client:
        job = client.submit(**QUICK, metadata={"test": "lost answer"})
    assert len(receiver.received) == 4
    listed = live.http.get("/jobs").json()["data"]
    assert [entry["id"] for entry in listed if entry["metadata"] == job.metadata] == [job.id]
    live.succeeded({"id": job.id})


def test_a_full_queue_is_waited_out_only_within_the_clients_patience(receiver):
    full = b'{"error": {"code": "queue_full", "message": "Full"}}'
    receiver.answer = lambda _: reply(429, full, Retry_After=1)
    with Client(receiver.url, retry_seconds=1.9) as client, pytest.raises(ApiError, match="Full"):
        client.submit("a")
    assert len(receiver.received) == 2


@embedded_only
def test_a_download_is_retried_checked_and_keeps_the_key_from_the_store(
    live, client, receiver, tmp_path
):
    job = client.wait(client.submit(**QUICK))
    clip, target = live.download({"id": job.id}), tmp_path / "clip.mp4"
    answers = iter([reply(200, clip)[:-100], reply(200, clip), reply(200, clip[::-1])])
    with Receiver(lambda _: next(answers)) as store, Client(receiver.url, "secret") as far:
        receiver.answer = lambda _: reply(307, Location=store.url)
        assert far.download(job, target).read_bytes() == clip
        with pytest.raises(ApiError, match="SHA-256"):
            far.download(job, target)
    assert (list(tmp_path.iterdir()), target.read_bytes()) == ([target], clip)
    assert receiver.received[0].headers["authorization"] == "Bearer secret"
    assert not any("authorization" in sent.headers for sent in store.received)


@embedded_only
def test_a_list_goes_on_past_its_first_page(live, client, receiver):
    ids = [client.wait(client.submit(**QUICK)).id for _ in range(3)]

    def in_pages_of_one(sent):
        sent.path = sent.path.replace("limit=100", "limit=1")
        return pass_on(live, sent)

    receiver.answer = in_pages_of_one
    with Client(receiver.url) as paging:
        jobs = paging.jobs()
        assert [next(jobs).id for _ in ids] == ids[::-1]
    assert len(receiver.received) == 3


@embedded_only
def test_the_example_saves_a_clip_for_each_prompt(live, tmp_path):
    example = Path(__file__).parents[2] / "examples" / "make_clips.py"
    env = os.environ | {"REELQ_URL": live.url}
    subprocess.run([sys.executable, example, "one", "two"], cwd=tmp_path, env=env, check=True)
    assert len(list(tmp_path.glob("job_*.mp4"))) == 2


@embedded_only
def test_a_token_submits_follows_and_downloads_only_its_own_job(live, client):
    token = client.create_token(max_jobs=1, max_gpu_seconds=1e6, expires_in=600)
    with Client(live.url, token.token) as browser:
        clip = browser.download(job := browser.submit(**QUICK, input=image()))
        with pytest.raises(ApiError) as refused:
            browser.submit(**QUICK)
    assert refused.value.code == "token_exhausted"
    other = client.wait(client.submit(**QUICK))
    with Client(live.url, client.create_token(job).token) as browser:
        assert browser.download(job.id) == clip
        with pytest.raises(ApiError, match="no job"):
            browser.wait(other)


def test_what_a_proxy_left_undone_is_not_reported_as_done(receiver):
    answers = {"/elsewhere": reply(), "/uploads": reply(413)}
    receiver.answer = lambda sent: answers.get(sent.path, reply(302, location="/elsewhere"))
    with Client(receiver.url) as client:
        with pytest.raises(ApiError, match=r"POST was redirected to \S+/elsewhere"):
            client.cancel("job_1")
        with pytest.raises(ApiError, match="client_max_body_size"):
            client.upload(b"picture")
