"""The sender, one pass at a time. A cancelled job makes a webhook without a worker."""

import asyncio
import base64
import json
from datetime import UTC, datetime

import httpx
import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from reelq.jobs.auth import keys
from reelq.jobs.auth.address_guard import AddressGuard
from reelq.jobs.db.database import now
from reelq.jobs.db.tables import deliveries
from reelq.jobs.webhooks import outbox, sender, signing
from reelq.spec.job import Tenant
from reelq.spec.request import JobRequest
from support.api import http_to, refusal
from support.receiver import Receiver, reply
from support.service import QUICK, until
from support.service_fixtures import cluster_is_slow

CLOSED = AddressGuard(resolver=lambda host: ["127.0.0.1"])
OPEN = CLOSED.allowing(["127.0.0.1"])
embedded_only = pytest.mark.parametrize("deployment", ["embedded"])


def end_job(service, url, tenant="default"):
    job = service.submit(JobRequest(**QUICK, webhook_url=url), Tenant(tenant))
    return service.cancel(job.id, tenant)


def sender_of(service, guard=OPEN):
    return sender.Sender(service.db, lambda job_id: service.get(job_id, None), lambda: guard)


def send_due(service, guard=OPEN, senders=1):
    """Send what is due, with new senders each time, as after a restart."""

    async def one_pass():
        one = sender_of(service, guard)
        started = await one.start_due()
        await one.settle()
        return started

    async def together():
        return sum(await asyncio.gather(*(one_pass() for _ in range(senders))))

    return asyncio.run(together())


def newest(service):
    return outbox.page(service.db, 1, None).data[0]


def hurry(service):
    pending = deliveries.update().where(deliveries.c.status == "pending")
    with service.db.connect() as connection:
        connection.execute(pending.values(due_at=now()))


def test_a_webhook_is_signed_sent_once_and_logged(job_service, receiver):
    http = http_to(job_service)
    job = end_job(job_service, f"http://ann:p%40ss@hooks.invalid:{receiver.port}/hook?token=é")
    assert (send_due(job_service), send_due(job_service)) == (1, 0)

    (sent,) = receiver.received
    event = Webhook(http.get("/webhooks/secret").json()["secret"]).verify(sent.body, sent.headers)
    assert list(event) == ["type", "timestamp", "data"]
    assert event["type"] == "job.cancelled"
    assert event["data"] == http.get(f"/jobs/{job.id}").json()
    assert (sent.path, sent.headers["content-type"]) == ("/hook?token=%C3%A9", "application/json")
    assert sent.headers["authorization"] == f"Basic {base64.b64encode(b'ann:p@ss').decode()}"

    (logged,) = http.get("/webhooks/deliveries", params={"job_id": job.id}).json()["data"]
    assert (logged["id"], logged["status"]) == (sent.headers["webhook-id"], "delivered")
    assert [(attempt["status_code"], attempt["error"]) for attempt in logged["attempts"]] == [
        (200, None)
    ]


@cluster_is_slow
def test_no_webhook_is_written_unless_the_result_is(job_service, receiver, monkeypatch):
    def record_then_crash(connection, record=outbox.record_result, **event):
        record(connection, **event)
        raise RuntimeError

    monkeypatch.setattr(outbox, "record_result", record_then_crash)
    with pytest.raises(RuntimeError):
        end_job(job_service, receiver.url)
    assert job_service.list(None).data[0].status == "queued"
    assert outbox.page(job_service.db, 1, None).data == []


@cluster_is_slow
def test_retries_follow_the_standards_schedule_then_a_replay_starts_over(job_service, receiver):
    receiver.answer = lambda _: reply(500, b"private words")
    end_job(job_service, receiver.url)
    for wait in (5, 300, 1800, 7200, 18_000, 36_000, 50_400, 72_000, 86_400):
        before = datetime.now(UTC)
        assert send_due(job_service) == 1
        due = newest(job_service).next_attempt_at
        assert (due - before).total_seconds() >= wait
        assert (due - datetime.now(UTC)).total_seconds() <= 1.1 * wait
        hurry(job_service)
    send_due(job_service)
    given_up = newest(job_service)
    assert (given_up.status, len(given_up.attempts), send_due(job_service)) == ("failed", 10, 0)
    assert "private" not in given_up.model_dump_json()

    replayed = http_to(job_service).post(f"/webhooks/deliveries/{given_up.id}/replay")
    assert (replayed.status_code, replayed.json()["status"]) == (202, "pending")
    assert (send_due(job_service), newest(job_service).status) == (1, "pending")
    receiver.answer = lambda _: reply(204)
    hurry(job_service)
    assert (send_due(job_service), newest(job_service).status) == (1, "delivered")
    assert {sent.headers["webhook-id"] for sent in receiver.received} == {given_up.id}
    assert len({sent.json["timestamp"] for sent in receiver.received}) == 1


@embedded_only
@pytest.mark.parametrize(
    ("answer", "status", "error"),
    [
        (reply(410), "failed", "410"),
        (reply(307, Location="/elsewhere"), "pending", "redirects are not followed"),
        (b"private words\r\n\r\n", "pending", "did not answer in HTTP"),
        (b"", "pending", "hung up"),
    ],
)
def test_what_is_not_2xx_is_a_failure(job_service, receiver, answer, status, error):
    receiver.answer = lambda _: answer
    end_job(job_service, receiver.url)
    send_due(job_service)
    delivery = newest(job_service)
    assert (delivery.status, len(receiver.received)) == (status, 1)
    assert error in delivery.attempts[0].error
    assert "private" not in delivery.model_dump_json()


@embedded_only
def test_a_receiver_that_never_answers_or_speaks_no_tls_is_a_failure(
    job_service, receiver, monkeypatch
):
    monkeypatch.setattr(sender, "TIMEOUT_SECONDS", 0.2)
    receiver.answer = receiver.hang
    end_job(job_service, receiver.url)
    send_due(job_service)
    assert "did not answer within" in newest(job_service).attempts[0].error
    end_job(job_service, receiver.url.replace("http:", "https:"))
    send_due(job_service)
    assert newest(job_service).attempts[0].error


@embedded_only
@pytest.mark.parametrize("bytes_sent", [0, 20])
def test_a_webhook_that_breaks_off_is_sent_again_whole(
    job_service, receiver, monkeypatch, bytes_sent
):
    async def break_off(stream):
        yield b"".join(stream)[:bytes_sent]
        raise httpx.WriteError("The connection is gone")

    job = end_job(job_service, receiver.url)
    with monkeypatch.context() as broken:
        broken.setattr(httpx.ByteStream, "__aiter__", break_off)
        send_due(job_service)
    assert newest(job_service).status == "pending"
    hurry(job_service)
    send_due(job_service)
    assert newest(job_service).status == "delivered"
    assert [sent.json["data"]["id"] for sent in receiver.received] == [job.id]


@embedded_only
def test_proxy_variables_are_ignored(job_service, receiver, monkeypatch):
    with Receiver() as proxy:
        for name in ("http_proxy", "all_proxy", "HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, proxy.url)
        monkeypatch.setenv("no_proxy", "")
        end_job(job_service, f"http://hooks.invalid:{receiver.port}/")
        send_due(job_service)
        assert (len(receiver.received), proxy.received) == (1, [])


@embedded_only
def test_a_name_that_leads_to_a_private_address_is_not_dialled(job_service, receiver):
    end_job(job_service, f"http://hooks.invalid:{receiver.port}/")
    send_due(job_service, CLOSED)
    assert receiver.received == []
    assert "REELQ_WEBHOOK_ALLOW" in newest(job_service).attempts[0].error


@embedded_only
def test_loopback_is_open_only_on_a_keyless_loopback_server(job_service, receiver):
    request = QUICK | {"webhook_url": receiver.url}
    local = http_to(job_service)
    assert local.post("/jobs", json=request).status_code == 202
    trusting = http_to(job_service, host="0.0.0.0", no_auth=True)
    assert "REELQ_WEBHOOK_ALLOW" in refusal(trusting.post("/jobs", json=request), 422)
    local.headers["Authorization"] = f"Bearer {keys.create(job_service.db, 'alice')[1]}"
    assert "webhook_url: 127.0.0.1" in refusal(local.post("/jobs", json=request), 422)


def test_racing_senders_send_each_webhook_once(job_service, receiver):
    for n in range(20):
        end_job(job_service, f"{receiver.url}/{n}")
    while send_due(job_service, senders=4):
        pass
    assert sorted(int(sent.path[1:]) for sent in receiver.received) == list(range(20))


@cluster_is_slow
def test_a_hung_receivers_backlog_delays_no_other(job_service, receiver, monkeypatch):
    monkeypatch.setattr(sender, "TIMEOUT_SECONDS", 3600)
    monkeypatch.setattr(sender, "CLAIM_SECONDS", 3600)
    monkeypatch.setattr(sender, "STOP_SECONDS", 0.5)
    receiver.answer = lambda sent: reply() if sent.path == "/well" else receiver.hang(sent)
    with job_service.db.transaction() as connection:
        for n in range(600):
            url = f"{receiver.url}/hung?n={n}"
            outbox.record_event(connection, type="test", tenant="default", url=url, data={"n": n})
    end_job(job_service, f"{receiver.url}/well")

    async def run():
        async with sender_of(job_service).running():
            await asyncio.to_thread(until, lambda: newest(job_service).status == "delivered")
            await asyncio.to_thread(receiver.wait_for, 17)

    asyncio.run(run())
    hung = [json.loads(sent.body)["data"] for sent in receiver.received if sent.path != "/well"]
    assert len(hung) == 16 and {"n": 0} in hung
    # A sender that stops hands back what it had in flight.
    until(lambda: len(outbox.due(job_service.db, {}, limit=1000)) == 600)


@cluster_is_slow
def test_a_late_sender_does_not_undo_a_replay(job_service, receiver):
    end_job(job_service, receiver.url)

    def replay_meanwhile(sent):
        outbox.replay(job_service.db, sent.headers["webhook-id"], None)
        return reply(410)

    receiver.answer = replay_meanwhile
    send_due(job_service)
    assert (newest(job_service).status, len(newest(job_service).attempts)) == ("pending", 1)


@cluster_is_slow
def test_the_old_secret_signs_too_for_a_while_after_a_rotation(job_service, receiver):
    http = http_to(job_service)
    old = http.get("/webhooks/secret").json()["secret"]
    new = http.post("/webhooks/secret/rotate").json()["secret"]
    assert old != new == http.get("/webhooks/secret").json()["secret"]

    def verifies_with():
        end_job(job_service, receiver.url)
        send_due(job_service)
        for secret in (old, new):
            try:
                Webhook(secret).verify(receiver.received[-1].body, receiver.received[-1].headers)
                yield secret
            except WebhookVerificationError:
                pass

    assert list(verifies_with()) == [old, new]
    with job_service.db.connect() as connection:
        connection.execute(signing.webhook_secrets.update().values(previous_until=now()))
    assert list(verifies_with()) == [new]


@cluster_is_slow
def test_secrets_and_deliveries_are_a_tenants_own_and_go_with_their_job(job_service, receiver):
    alice, bob = (http_to(job_service, keys.create(job_service.db, n)[1]) for n in ("al", "bob"))
    assert alice.get("/webhooks/secret").json() != bob.get("/webhooks/secret").json()
    jobs = [end_job(job_service, receiver.url, "al") for _ in range(2)]
    first = alice.get("/webhooks/deliveries?limit=1").json()
    second = alice.get(f"/webhooks/deliveries?limit=1&cursor={first['next_cursor']}").json()
    assert [page["data"][0]["job_id"] for page in (second, first)] == [job.id for job in jobs]
    assert second["next_cursor"] is None

    path = f"/webhooks/deliveries/{first['data'][0]['id']}"
    assert bob.get("/webhooks/deliveries").json()["data"] == []
    refusal(bob.get(path), 404)
    refusal(bob.post(f"{path}/replay"), 404)
    assert alice.get(path).json() == first["data"][0]
    alice.delete(f"/jobs/{jobs[1].id}")
    refusal(alice.get(path), 404)
