"""One cluster, one fault after another. Each test begins with it healthy."""

import hashlib
import resource
import signal
import time

import psutil
import pytest

from support.relay import StoreRelay
from support.service import HELD, QUICK, until
from support.service_fixtures import logs_on_failure, make_site

LEASE = 3


@pytest.fixture(scope="module")
def store(seaweed):
    with StoreRelay(seaweed) as relay:
        yield relay


@pytest.fixture(scope="module")
def cluster(request, store):
    site = make_site(
        request, "cluster", lease_seconds=LEASE, max_attempts=2, AWS_ENDPOINT_URL=store.url
    )
    try:
        site.start()
        yield site
    finally:
        site.close()


@pytest.fixture
def site(request, cluster, worker, store):
    until(lambda: cluster.http.get("/health").is_success, "a healthy service")
    with logs_on_failure(request, [cluster]):
        yield cluster
    store.fault = None
    worker.thaw()


@pytest.fixture
def worker(cluster):
    """The running worker, or a new one if an earlier test has stopped it."""
    running = [each for each in cluster.commands if each.running and "worker" in each.process.args]
    return running[0] if running else cluster.worker().ready()


@pytest.fixture
def undisturbed(site):
    """The checksum of HELD before the test's fault."""
    return site.succeeded(site.release(site.submit(HELD)))["output"]["sha256"]


def meet(store, fault, site):
    """A job whose upload has run into this fault."""
    store.fault, before = fault, store.uploads_met
    job = site.submit()
    until(lambda: store.uploads_met > before, "an upload")
    return job


def outlast_a_lease(site, job):
    query = "SELECT lease_until FROM jobs WHERE id = :id"
    [(lease,)] = site.sql(query, id=job["id"])
    until(lambda: site.sql("SELECT now()")[0][0] > lease)


def files_of(site, job):
    return sorted(key.rpartition("-")[2] for key in site.stored() if job["id"] in key)


def cause_of_ill_health(site):
    return site.http.get("/health").json().get("error", {}).get("message", "")


def test_a_dead_rank_restarts_the_group_and_the_retry_gives_the_same_clip(
    site, worker, undisturbed
):
    job = site.running(site.submit(HELD))
    worker.ranks[0].kill()
    job = site.succeeded(site.release(job))
    assert (job["attempts"], site.outcomes(job)) == (2, ["failed", "succeeded"])
    assert job["output"]["sha256"] == undisturbed


def test_a_job_that_keeps_killing_its_ranks_fails_and_costs_a_paused_one_nothing(
    site, worker, undisturbed
):
    bulk = site.running(site.submit(HELD, priority="bulk"))
    poison = site.submit(HELD, priority="interactive")
    for attempt in (1, 2):
        site.when(poison, lambda job, n=attempt: job["attempts"] == n and job["progress"]["step"])
        worker.ranks[0].kill()
    error = site.ended(poison)["error"]
    assert error["code"] == "ranks_lost"
    assert error["message"].startswith("Gave up after attempt 2. Rank 0 was killed by signal 9")
    bulk = site.succeeded(site.release(bulk))
    assert (bulk["attempts"], bulk["output"]["sha256"]) == (1, undisturbed)
    assert site.outcomes(bulk)[0] == "handed_back"


def test_out_of_memory_fails_the_job_with_advice_and_spares_the_next(site, worker, undisturbed):
    [rank] = worker.ranks
    limit = rank.memory_info().vms + (50 << 20)
    rank.rlimit(resource.RLIMIT_AS, (limit, limit))
    job = site.ended(site.submit(size="720p", num_frames=401))
    assert (job["error"]["code"], job["attempts"]) == ("out_of_memory", 1)
    assert "1280x720 with 401 frames does not fit" in job["error"]["message"]
    assert site.succeeded(site.release(site.submit(HELD)))["output"]["sha256"] == undisturbed


def test_a_worker_frozen_inside_a_transaction_loses_its_job_and_records_nothing(site, worker):
    waiting = "SELECT 1 FROM pg_locks WHERE NOT granted AND relation = 'attempts'::regclass"
    with site.db.transaction() as blocker:
        blocker.exec_driver_sql("LOCK TABLE attempts")  # which its completion writes to
        job = site.submit()
        until(lambda: site.sql(waiting), "the worker's transaction")
        worker.freeze()
    site.when(job, lambda job: job["status"] == "queued")
    worker.thaw()
    assert site.outcomes(site.succeeded(job)) == ["failed", "succeeded"]
    until(
        lambda: files_of(site, job) == ["2.mp4", "2.poster.jpg"], "the first upload to be deleted"
    )


@pytest.mark.parametrize("fault", ["down", "full"])
def test_a_finished_clip_waits_for_the_store(site, store, fault):
    job = meet(store, fault, site)
    if fault == "down":
        assert "storage" in cause_of_ill_health(site)
        outlast_a_lease(site, job)
    store.fault = None
    job = site.succeeded(job)
    assert site.outcomes(job) == ["succeeded"]
    assert hashlib.sha256(site.download(job)).hexdigest() == job["output"]["sha256"]


def test_the_next_job_runs_during_an_upload_but_clips_do_not_pile_up(site, store):
    jobs = [meet(store, "hung", site), meet(store, "hung", site), site.submit()]
    assert site.get(jobs[2], wait=1.5)["status"] == "queued"
    store.fault = None
    assert [site.succeeded(job)["attempts"] for job in jobs] == [1, 1, 1]


def test_a_job_cancelled_during_its_upload_leaves_no_file(site, store):
    job = meet(store, "hung", site)
    site.http.post(f"/jobs/{job['id']}/cancel")
    swept = "SELECT due_at FROM garbage WHERE due_at = forget_at AND prefix LIKE :job"
    [first] = until(lambda: site.sql(swept, job=f"%{job['id']}%"), "the first sweep")
    store.fault = None
    until(lambda: site.sql(swept, job=f"%{job['id']}%") not in ([], [first]), "another sweep")
    assert files_of(site, job) == []


def test_a_finished_clip_waits_for_the_database_beyond_its_lease(site, store, postgres, worker):
    job = meet(store, "hung", site)
    postgres.kill()
    try:
        store.fault = None
        worker.says(f"{job['id']}: will try again. The database does not answer")
        assert site.http.post("/jobs", json=QUICK).status_code == 503
        assert "database" in cause_of_ill_health(site)
        time.sleep(LEASE)  # the outage
    finally:
        postgres.start()
    until(lambda: site.http.get("/health").is_success)
    assert site.outcomes(site.succeeded(job)) == ["succeeded"]


@pytest.mark.parametrize("fault", ["kill", "freeze", "flush"])
def test_jobs_run_without_redis_and_wake_ups_resume_with_it(site, redis_server, fault):
    getattr(redis_server, fault)()
    try:
        assert site.succeeded(site.submit())["attempts"] == 1
    finally:
        redis_server.thaw()
        redis_server.start()
    site.wait_for_wake_ups()


def test_the_api_may_die_while_a_job_runs(site):
    job = site.running(site.submit(HELD))
    [api] = [each for each in site.commands if each.running and "api" in each.process.args]
    api.kill()
    site.api().ready()
    assert site.outcomes(site.succeeded(site.release(job))) == ["succeeded"]


def test_after_three_failed_jobs_a_worker_claims_nothing_until_its_self_test_passes(site, worker):
    process, unlimited = psutil.Process(worker.process.pid), resource.RLIM_INFINITY
    process.rlimit(resource.RLIMIT_FSIZE, (100, unlimited))  # No clip can be written.
    try:
        for _ in range(2):
            assert site.ended(site.submit())["status"] == "failed"
        third = site.submit()
        until(lambda: "self-test failed" in cause_of_ill_health(site), "a failed self-test")
        spared = site.submit()
        assert site.get(spared, wait=1.5)["attempts"] == 0
    finally:
        process.rlimit(resource.RLIMIT_FSIZE, (unlimited, unlimited))
    assert site.succeeded(spared)["attempts"] == 1
    site.ended(third)


def test_sigterm_lets_a_job_finish_and_claims_no_other(site, worker):
    running, waiting = site.running(site.submit(HELD)), site.submit()
    worker.process.send_signal(signal.SIGTERM)
    worker.says("Stopping; running jobs have")
    site.release(running)
    assert worker.exit_status() == 0
    assert site.outcomes(site.succeeded(running)) == ["succeeded"]
    assert site.get(waiting)["attempts"] == 0
    assert "none is running" in cause_of_ill_health(site)
    site.http.post(f"/jobs/{waiting['id']}/cancel")
