"""Every fault, at seeded random moments, under a stream of jobs. `make chaos` is the long form."""

import contextlib
import functools
import hashlib
import json
import os
import random
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor, as_completed
from datetime import UTC, datetime

import httpx
import psutil
import pytest
from standardwebhooks import Webhook

from reelq.client import Client, Manifest, ReelqError
from reelq.jobs.errors import DatabaseUnavailable
from support.hooks import POISON, TEAMS
from support.proxy import TcpProxy
from support.receiver import Receiver
from support.relay import StoreRelay
from support.service import PATIENCE, QUICK, READY, SLOW, until

JOBS = int(os.environ.get("REELQ_CHAOS_JOBS", 48))
SEED = int(os.environ.get("REELQ_CHAOS_SEED", 1))
LONG_FORM = JOBS >= 500
CALM_SECONDS = max(1.5, JOBS / 150)
"""The longest pause between two faults of a series. Without pauses, a long run would take hours."""
LEASE = 3
CHECKPOINT = 0.1
ROWS = 8
ATTEMPTS = 8
"""Enough for the unluckiest job, so that any failure of a sound one is a fault of ours."""

pytestmark = pytest.mark.slow


class Chaos:
    """Four series of faults run at once: of workers, of the database, of servers and of jobs."""

    def __init__(self, site, store, proxy):
        self.site, self.store, self.proxy = site, store, proxy
        self.postgres, self.redis, self.seaweed = site.servers
        self.api, self.workers = site.api(), [self.start_worker(n) for n in range(3)]
        self.done = Counter()
        self.series = [
            [self.kill_worker, self.kill_rank, self.terminate_worker, self.freeze_worker],
            [self.freeze_worker_in_transaction, self.restart_postgres, self.kill_api],
            [self.kill_redis, self.freeze_redis, self.flush_redis],
        ]
        self.series[1] += [self.silent_failover, self.read_only_spell, self.freeze_postgres]
        self.series[2] += [self.store_down, self.store_slow, self.store_full]
        # It takes no writes for 15 s after a restart.
        self.series[2] += [self.kill_store] * LONG_FORM
        self.series.append([self.poisoned_job, self.retention_during_an_export])
        self.poisoned = []
        self._choosing = threading.Lock()
        self._victims = set()

    def run(self, enough):
        """Go through every series at least once, and again until `enough` is set."""

        def run_series(number):
            chance = random.Random(f"{SEED} {number}")
            while True:
                for fault in chance.sample(self.series[number], len(self.series[number])):
                    time.sleep(chance.uniform(0, CALM_SECONDS))
                    fault(chance)
                    self.done[fault.__name__] += 1
                if enough.is_set():
                    return

        with ThreadPoolExecutor(len(self.series)) as threads:
            for series in as_completed(
                threads.submit(run_series, n) for n in range(len(self.series))
            ):
                enough.set()  # If one series has failed, the others should end too.
                series.result()

    def start_worker(self, number):
        """The first is a mixed node, which gives the pool two layouts. The second shares steps,
        and the third is elastic."""
        flags = ["--mix", "1xcfg2,1x1"], ["--max-batch", "3"], ["--replicas", "4", "--elastic"]
        return self.site.worker(*flags[number])

    def kill_worker(self, chance):
        with self._busy_worker() as number:
            self.workers[number].kill()
            self.workers[number] = self.start_worker(number)

    def terminate_worker(self, chance):
        with self._busy_worker() as number:
            assert self.workers[number].stop() == 0
            self.workers[number] = self.start_worker(number)

    def kill_rank(self, chance):
        with self._busy_worker() as number:
            for rank in self.workers[number].ranks:
                with contextlib.suppress(psutil.NoSuchProcess):  # Its worker may be quicker.
                    rank.kill()

    def freeze_worker(self, chance):
        with self._busy_worker() as number:
            self.workers[number].freeze()
            time.sleep(LEASE * chance.uniform(1.5, 2))
            self.workers[number].thaw()

    def freeze_worker_in_transaction(self, chance):
        def frozen_while_it_waits():
            """Whoever ends an attempt writes to this table, with the job's row locked."""
            with contextlib.suppress(DatabaseUnavailable), self.site.db.transaction() as blocker:
                blocker.exec_driver_sql("LOCK TABLE attempts")
                time.sleep(0.3)
                waiting = "SELECT client_port FROM pg_stat_activity WHERE wait_event = 'relation'"
                ports = self.proxy.client_ports({port for (port,) in self.site.sql(waiting)})
                with self._choosing:
                    for number in set(range(3)) - self._victims:
                        process = psutil.Process(self.workers[number].process.pid)
                        if ports & {each.laddr.port for each in process.net_connections()}:
                            self._victims.add(number)
                            self.workers[number].freeze()
                            return [number]

        [number] = until(frozen_while_it_waits, "a worker inside a transaction")
        time.sleep(LEASE * chance.uniform(1.5, 2))
        self.workers[number].thaw()
        self._victims.remove(number)

    def restart_postgres(self, chance):
        self._outage(self.postgres.kill, self.postgres.start, chance)

    def silent_failover(self, chance):
        self.proxy.silence()

    def read_only_spell(self, chance):
        with self.postgres.read_only(self.site.env["REELQ_DATABASE_URL"]):
            time.sleep(LEASE * chance.uniform(0.2, 1.4))

    def freeze_postgres(self, chance):
        self._outage(self.postgres.freeze, self.postgres.thaw, chance)

    def kill_api(self, chance):
        self.api.kill()
        self.api = self.site.run("api", "--port", self.site.port).ready()

    def kill_redis(self, chance):
        self._outage(self.redis.kill, self.redis.start, chance)

    def freeze_redis(self, chance):
        self._outage(self.redis.freeze, self.redis.thaw, chance)

    def flush_redis(self, chance):
        self.redis.flush()

    def kill_store(self, chance):
        self._outage(self.seaweed.kill, self.seaweed.start, chance)

    def store_down(self, chance):
        self._store_fault("down", chance)

    def store_slow(self, chance):
        self._store_fault("slow", chance)

    def store_full(self, chance):
        self._store_fault("full", chance)

    def poisoned_job(self, chance):
        request = QUICK | {"prompt": POISON, "priority": chance.choice(["interactive", "bulk"])}
        key = {"Idempotency-Key": f"poison {len(self.poisoned)}"}
        job = insist(self.site, "POST", "/jobs", json=request, headers=key).json()
        self.poisoned.append(job["id"])
        path = f"/jobs/{job['id']}?wait=5"
        until(lambda: insist(self.site, "GET", path).json()["finished_at"], "its end", 900)

    def retention_during_an_export(self, chance):
        """The batch's time runs out just after its export has begun."""
        name = f"batch-{self.done['retention_during_an_export']}"
        manifest, folder = self.site.folder / f"{name}.jsonl", self.site.folder / name
        manifest.write_text("".join(json.dumps(QUICK | {"id": n}) + "\n" for n in range(ROWS)))
        held = (
            "SELECT 1 FROM batches JOIN batch_holds ON batch_id = id "
            "WHERE name = :name AND held_until > now() + interval '30 s'"
        )
        age = "UPDATE batches SET completed_at = now() - interval '2 days' WHERE name = :name"

        def expire(done, total):
            if done == 1:
                until(lambda: sql(self.site, held, name=name), "the export's hold")
                sql(self.site, age, name=name)
                time.sleep(2)  # Every process runs retention twice in this time.

        with Client(self.site.url, retry_seconds=PATIENCE) as client:
            until(lambda: answers(client), "the API")
            client.batches.submit(name, Manifest(manifest))
            until(lambda: client.batches.get(name).completed_at, "the batch", 900)
            exported = client.batches.export(name, folder, include_flagged=True, on_progress=expire)
            assert (exported.clips, exported.left_out) == (ROWS, {})
            until(lambda: client.batches.get(name).counts.deleted == ROWS, "retention")
            again = client.batches.export(name, folder)
        assert len(again.only_here) == len(list(folder.rglob("*.mp4"))) == ROWS

    def restart_what_could_not_start(self):
        """As a supervisor would, for a worker that began in too long an outage."""
        for number, worker in enumerate(self.workers):
            if number not in self._victims and not worker.running:
                assert "Starting: will try again" in worker.log, worker.log
                self.workers[number] = self.start_worker(number)

    def _store_fault(self, fault, chance):
        set_fault = functools.partial(setattr, self.store, "fault")
        self._outage(lambda: set_fault(fault), lambda: set_fault(None), chance)

    def _outage(self, begin, end, chance):
        begin()
        try:
            time.sleep(LEASE * chance.uniform(0.2, 1.4))
        finally:
            end()

    @contextlib.contextmanager
    def _busy_worker(self):
        def choose():
            with contextlib.suppress(DatabaseUnavailable), self._choosing:
                busy = self.site.sql("SELECT replica_id FROM jobs WHERE status = 'running'")
                for number in set(range(3)) - self._victims:
                    log = self.workers[number].log
                    # A worker exits if one of its replicas is killed before it has first started.
                    if READY in log and any(f"on replica {replica}" in log for (replica,) in busy):
                        self._victims.add(number)
                        return [number]
                self.restart_what_could_not_start()

        [number] = until(choose, "a busy worker")
        yield number
        self._victims.remove(number)


def answers(client):
    """A client is patient only with a server that has answered it once."""
    with contextlib.suppress(ReelqError):
        return [list(client.batches.list())]


def sql(site, statement, **values):
    def rows():
        with contextlib.suppress(DatabaseUnavailable):
            return [site.sql(statement, **values)]

    return until(rows, "the database")[0]


def insist(site, method, path, **options):
    """The API's first answer that is no outage."""

    def answer():
        with contextlib.suppress(httpx.TransportError):
            response = site.http.request(method, path, **options)
            assert response.status_code != 500, response.text
            return response.status_code != 503 and response

    return until(answer, f"{method} {path}")


def queued(site):
    return sql(site, "SELECT count(*) FROM jobs WHERE status = 'queued'")[0][0]


def submit_all(site, webhook_url, faults, enough):
    """Submit at least JOBS, and until the faults end. Returns whether each id was cancelled."""
    chance, cancelled = random.Random(SEED), {}
    while not faults.done():
        if len(cancelled) >= JOBS:
            enough.set()
        seed = chance.randrange(10)
        request = QUICK | {"num_inference_steps": 40 if seed < 3 else 2, "seed": seed}
        request |= {"priority": chance.choice(["bulk", "bulk", "normal", "interactive"])}
        key = {"Idempotency-Key": str(len(cancelled))}
        answer = insist(
            site, "POST", "/jobs", json=request | {"webhook_url": webhook_url}, headers=key
        )
        assert answer.status_code == 202, answer.text
        id, cancel = answer.json()["id"], chance.random() < 0.1
        time.sleep(chance.uniform(0, 0.3) if cancel else 0)
        cancelled[id] = cancel and insist(site, "POST", f"/jobs/{id}/cancel").status_code == 200
        if len(cancelled) % 10 == 0:
            until(lambda: queued(site) < 20 or time.sleep(0.2), "room in the queue", 900)
    return cancelled


def repeated_steps(site, succeeded):
    """In words, how many of their steps the ranks took more than once."""
    taken = Counter()
    for attempt, steps in site.steps_taken().items():
        taken[attempt.rpartition("-")[0]] += steps
    needed = sum(job["progress"]["steps"] for job in succeeded)
    twice = sum(taken[job["id"]] for job in succeeded) - needed
    kept = [step for job in succeeded if (step := job["provenance"]["resumed_at_step"])]
    shared = sum(job["provenance"]["shared_steps"] for job in succeeded)
    layouts = Counter(job["provenance"]["layout"] for job in succeeded)
    return (
        f"steps done twice: {twice} of {needed} ({twice / needed:.2%}); {len(kept)} jobs resumed, "
        f"which kept {sum(kept)} steps\nlayouts: {dict(layouts)}; {shared} shared steps"
    )


def test_nothing_is_lost_whatever_breaks(new_site, postgres, seaweed):
    with (
        StoreRelay(seaweed) as store,
        TcpProxy(postgres.port) as proxy,
        Receiver() as receiver,
        ThreadPoolExecutor(1) as thread,
    ):
        site = new_site(
            "cluster",
            lease_seconds=LEASE,
            database_timeout_seconds=LEASE,
            max_attempts=ATTEMPTS,
            checkpoint_seconds=CHECKPOINT,
            retention_days=1,
            **{TEAMS: 1},
            AWS_ENDPOINT_URL=store.url,
        )
        site.migrate()  # The test's own connections are made now, and so bypass the proxy.
        site.env["REELQ_DATABASE_URL"] = proxy.url_for(site.env["REELQ_DATABASE_URL"])
        chaos = Chaos(site, store, proxy)
        for command in (chaos.api, *chaos.workers):
            command.ready()
        faults = thread.submit(chaos.run, enough := threading.Event())
        try:
            cancelled = submit_all(site, receiver.url, faults, enough)
        finally:
            enough.set()
        faults.result()
        chaos.restart_what_could_not_start()

        jobs = {id: site.ended({"id": id}) for id in cancelled}
        assert len(sql(site, "SELECT id FROM jobs")) == len(jobs) + len(chaos.poisoned)
        for id in chaos.poisoned:
            job = site.get({"id": id})
            assert (job["status"], job["attempts"]) == ("failed", ATTEMPTS), job
        checksums = defaultdict(set)
        for id, job in jobs.items():
            assert job["status"] == ("cancelled" if cancelled[id] else "succeeded"), job
            assert site.outcomes(job).count("succeeded") == (not cancelled[id])
            if not cancelled[id]:
                assert hashlib.sha256(site.download(job)).hexdigest() == job["output"]["sha256"]
                made = job["provenance"]
                if set(made["resumed_from"]) <= {made["layout"]} and not made["shared_steps"]:
                    checksums[job["request"]["seed"], made["layout"]].add(job["output"]["sha256"])
        assert all(len(of_one_kind) == 1 for of_one_kind in checksums.values())

        sql(site, "UPDATE garbage SET due_at = now()")  # the second sweep, which is a day away
        made = site.sql("SELECT artifacts FROM jobs WHERE status = 'succeeded'")
        results = {file["key"] for (files,) in made for file in files.values()}
        until(lambda: site.stored() == results, "the store to hold just the results")

        sql(site, "UPDATE deliveries SET due_at = now() WHERE due_at IS NOT NULL")
        until(lambda: not site.sql("SELECT 1 FROM deliveries WHERE status <> 'delivered'"))
        verifier = Webhook(site.http.get("/webhooks/secret").json()["secret"])
        events = defaultdict(set)
        for received in receiver.received:
            event = received.json
            # The library's own `verify` refuses a webhook that is over five minutes old.
            sent = datetime.fromtimestamp(int(received.headers["webhook-timestamp"]), UTC)
            signature = verifier.sign(received.headers["webhook-id"], sent, received.body.decode())
            assert signature == received.headers["webhook-signature"]
            events[event["data"]["id"]].add((event["type"], received.headers["webhook-id"]))
        types = {id: [type for type, _ in seen] for id, seen in events.items()}
        assert types == {id: [f"job.{job['status']}"] for id, job in jobs.items()}

    assert not [command.log for command in site.commands if "nexpected error" in command.log]
    endings = site.sql("SELECT outcome, error_code, count(*) FROM attempts GROUP BY 1, 2")
    assert {"worker_lost"} <= {code for _, code, _ in endings}, "no fault met a job"
    print(f"\n{len(jobs)} jobs, {sum(cancelled.values())} cancelled, seed {SEED}")
    print(repeated_steps(site, [job for id, job in jobs.items() if not cancelled[id]]))
    print(f"faults: {dict(chaos.done)}\nattempts: {endings}\nwebhooks: {len(receiver.received)}")


def footprint(site):
    commands = [command for command in site.commands if command.running]
    service = [psutil.Process(command.process.pid) for command in commands]
    ranks = [rank for command in commands for rank in command.ranks]
    processes = service + ranks
    return {
        "service MB": round(sum(each.memory_info().rss for each in service) / 1e6),
        "ranks MB": round(sum(each.memory_info().rss for each in ranks) / 1e6),
        "descriptors": sum(each.num_fds() for each in processes),
        "threads": sum(each.num_threads() for each in processes),
        "files": len(list(site.temporary.glob("reelq-*/*"))),
    }


def at_rest(site):
    """The least of a few looks, since one may come before a clip's memory has been returned."""
    looks = []
    for _ in range(4):
        site.succeeded(site.submit())
        looks.append(until(lambda: (now := footprint(site))["files"] == 0 and now))
    return {name: min(look[name] for look in looks) for name in looks[0]}


@pytest.mark.parametrize("deployment", ["cluster", "embedded"][: 1 + LONG_FORM])
def test_memory_descriptors_and_files_level_off(new_site, deployment):
    """Half of the jobs are cancelled: while they denoise, or while they are decoded and encoded."""
    site = new_site(deployment, fresh=True)
    site.start()
    victims = [SLOW | {"size": "32x32"}, QUICK | {"size": "64x64", "num_frames": 201}]
    samples = []
    for _ in range(4):
        for number in range(JOBS // 4):
            victim = site.submit(victims[number % 2], prompt=f"Victim {len(samples)} {number}")
            survivor = site.submit(prompt=f"Survivor {len(samples)} {number}")
            site.when(victim, lambda job: job["progress"]["step"])
            assert site.http.post(f"/jobs/{victim['id']}/cancel").status_code == 200
            site.succeeded(survivor)
        samples.append(at_rest(site))
    print(f"\nafter each {JOBS // 2} jobs:", *samples, sep="\n")
    halfway, end = samples[1], samples[3]
    assert end["service MB"] < halfway["service MB"] * 1.03
    assert end["ranks MB"] < halfway["ranks MB"] * 1.03
    # Pools of connections and threads may grow by a few.
    assert end["descriptors"] <= halfway["descriptors"] + 8
    assert end["threads"] <= halfway["threads"] + 8
