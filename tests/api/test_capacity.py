"""One caller takes all that it may of an API, and the others are still served."""

import contextlib
import resource
import selectors
import socket
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from uvicorn.protocols.http.h11_impl import H11Protocol

from reelq.api import bodies, connections, uploads
from reelq.api.capacity import ApiCapacity
from reelq.jobs.auth import keys
from reelq.media.inputs import Probe
from support.api import answer_on, bearer, refusal, send_by_hand, serving
from support.disks import fill, small_disk
from support.samples import image
from support.service import QUICK, until

pytestmark = pytest.mark.parametrize("database", ["sqlite"])

MULTIPART = "Content-Type: multipart/form-data; boundary=x"
FILE_HEAD = b'--x\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'


@pytest.fixture
def capacity():
    return ApiCapacity(descriptors=256)


@pytest.fixture
def http(queue, capacity):
    with serving(queue.service, capacity=capacity) as http:
        yield http


@pytest.fixture(params=["httptools", "h11"])
def parser(request, monkeypatch):
    if request.param == "h11":
        monkeypatch.setattr(connections, "BASE_PROTOCOL", H11Protocol)


@pytest.fixture
def key_of(queue):
    return lambda tenant: keys.create(queue.db, tenant)[1]


@pytest.fixture
def sockets():
    opened = []
    yield opened
    for connection in opened:
        connection.close()


def hold_until_refused(budget, sockets, send):
    """Make requests that stay open, one at a time, and return the answer to the refused one."""
    while True:
        before, connection = budget.used, send()
        sockets.append(connection)
        with selectors.DefaultSelector() as answered:
            answered.register(connection, selectors.EVENT_READ)
            until(lambda b=before, a=answered: budget.used > b or a.select(0))
            if answered.select(0.02):
                return answer_on(connection)


@pytest.mark.parametrize("route", ["wait", "sync"])
def test_waiting_calls_leave_room_for_other_calls_and_tenants(
    queue, http, capacity, key_of, sockets, route
):
    ann, bob = key_of("ann"), key_of("bob")
    hers, his = queue.submit("ann").id, queue.submit("bob").id
    capacity.waits.total = 10

    def wait():
        key = f"Authorization: Bearer {ann}"
        if route == "wait":
            return send_by_hand(http, f"GET /jobs/{hers}?wait=600", key)
        form = "Content-Type: application/x-www-form-urlencoded", "Content-Length: 8"
        return send_by_hand(http, "POST /v1/videos/sync", key, *form, body=b"prompt=a")

    refused = hold_until_refused(capacity.waits, sockets, wait)
    assert (refused.status_code, refused.json()["error"]["code"]) == (503, "overloaded")
    assert "waiting calls: you may have 9" in refused.json()["error"]["message"]
    assert refused.headers["Retry-After"] and "x-should-retry" not in refused.headers
    assert len(queue.sql("SELECT id FROM jobs")) == (2 if route == "wait" else 2 + 9)
    assert http.get(f"/jobs/{hers}", headers=bearer(ann)).status_code == 200
    assert http.get(f"/jobs/{his}?wait=0.01", headers=bearer(bob)).status_code == 200
    sockets[0].close()
    until(lambda: http.get(f"/jobs/{hers}?wait=0.01", headers=bearer(ann)).is_success)


def test_unfinished_requests_leave_room_for_other_tenants(http, capacity, key_of, sockets):
    ann, bob = key_of("ann"), key_of("bob")
    head = f"Authorization: Bearer {ann}", "Content-Length: 100"
    refused = hold_until_refused(
        capacity.requests, sockets, lambda: send_by_hand(http, "POST /jobs", *head)
    )
    assert "requests in progress" in refusal(refused, 503, "overloaded")
    assert http.post("/jobs", json=QUICK, headers=bearer(bob)).status_code == 202


def test_liveness_is_answered_when_nothing_else_is(http, capacity):
    capacity.requests.total = 0
    refusal(http.get("/jobs"), 503, "overloaded")
    assert http.get("/health/live").status_code == 200


def test_connections_that_send_nothing_make_way_for_new_ones(
    parser, queue, http, capacity, sockets
):
    job = queue.submit()
    waiting = send_by_hand(http, f"GET /jobs/{job.id}?wait=600")
    until(lambda: capacity.waits.used)
    address = http.base_url.host, http.base_url.port
    sockets += [socket.create_connection(address) for _ in range(capacity.connections + 5)]
    assert http.get("/jobs").status_code == 200
    assert "too many connections" in refusal(answer_on(sockets[0]), 503, "overloaded")
    queue.service.cancel(job.id, None)
    assert answer_on(waiting).json()["status"] == "cancelled"


def test_headers_without_end_are_refused(parser, http):
    with socket.create_connection((http.base_url.host, http.base_url.port)) as connection:
        connection.sendall(b"GET /jobs HTTP/1.1\r\nX: ".ljust(65_537, b"x"))
        assert "65,536 bytes" in refusal(answer_on(connection), 431)
    for _ in range(3):  # The limit is for each request, and not for its connection or its body.
        body = {"prompt": "x" * 90_000}
        assert http.post("/jobs", json=body, headers={"X": "x" * 30_000}).status_code == 202


def test_bodies_count_by_the_memory_that_they_would_take(http, capacity):
    capacity.memory.total = 100_000
    assert http.post("/jobs", json={"prompt": "x" * 50_000}).status_code == 202
    nested = QUICK | {"metadata": {"a": [[]] * 5000}}
    assert "request bodies" in refusal(http.post("/jobs", json=nested), 503, "overloaded")
    until(lambda: capacity.memory.used == capacity.requests.used == 0)


@pytest.mark.parametrize("trickles", [False, True])
def test_a_stalled_upload_is_ended_and_its_room_given_back(http, capacity, monkeypatch, trickles):
    monkeypatch.setattr(bodies, "STALL_SECONDS", 0.5)
    start = FILE_HEAD + bytes(200_000)
    call = send_by_hand(http, "POST /uploads", MULTIPART, "Content-Length: 9000000", body=start)
    with selectors.DefaultSelector() as answered:
        answered.register(call, selectors.EVENT_READ)
        while trickles and not answered.select(0.1):
            call.sendall(b"x")
    assert "stopped coming" in refusal(answer_on(call), 408, "request_timeout")
    until(lambda: capacity.disk.used == 0)


def test_one_tenants_uploads_do_not_hold_up_anothers(http, key_of, monkeypatch):
    ann, bob, gate, decoding = key_of("ann"), key_of("bob"), threading.Event(), []

    def probe(file):
        file.seek(0)
        if file.read().startswith(b"slow"):
            decoding.append(file)
            gate.wait()
        return Probe("image", 64, 48)

    def upload(key, content):
        return http.post("/uploads", files={"file": content}, headers=bearer(key)).status_code

    monkeypatch.setattr(uploads, "probe", probe)
    with ThreadPoolExecutor(8) as threads:
        hers = [threads.submit(upload, ann, b"slow %d" % number) for number in range(8)]
        try:
            until(lambda: len(decoding) >= 3)
            assert (upload(bob, b"quick"), len(decoding)) == (200, 3)
        finally:
            gate.set()
    assert {future.result() for future in hers} == {200}


def test_a_full_temporary_folder_is_named_and_no_upload_fills_it(queue, tmp_path, monkeypatch):
    def undeclared(size):
        yield FILE_HEAD
        for _ in range(size >> 16):
            yield bytes(1 << 16)
        yield b"\r\n--x--\r\n"

    with small_disk(tmp_path / "tmp", 4) as disk:
        monkeypatch.setattr(tempfile, "tempdir", str(disk))
        with serving(queue.service) as http:
            large = http.post("/uploads", files={"file": bytes(5_000_000)})
            assert "TMPDIR" in refusal(large, 503, "overloaded")
            form = dict([MULTIPART.split(": ")])
            large = http.post("/uploads", content=undeclared(4_000_000), headers=form)
            assert "TMPDIR" in refusal(large, 503, "overloaded")
            filler = fill(disk)
            assert "TMPDIR" in refusal(http.post("/uploads", files={"file": image()}), 503)
            filler.unlink()
            assert http.post("/uploads", files={"file": image()}).status_code == 200


@contextlib.contextmanager
def descriptors(count):
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= before[1] < count:
        pytest.skip(f"needs a hard limit of {count} descriptors")
    resource.setrlimit(resource.RLIMIT_NOFILE, (count, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


@pytest.mark.slow
@pytest.mark.parametrize("hard_limit", [8192, 1024])
def test_two_thousand_waiting_clients_cost_no_job_an_attempt(
    new_site, database, sockets, hard_limit
):
    site = new_site("embedded", fresh=True)
    with descriptors(8192):
        server = site.serve()
        process = psutil.Process(server.process.pid)
        process.rlimit(resource.RLIMIT_NOFILE, (1024, hard_limit))  # while it is still importing
        server.ready()
        assert process.rlimit(resource.RLIMIT_NOFILE) == (hard_limit, hard_limit)
        site.http.post("/batches", json={"name": "held"}), site.http.post("/batches/held/pause")
        site.http.post("/batches/held/rows", json={"rows": [QUICK | {"id": 1}]})
        [(held,)] = site.sql("SELECT id FROM jobs")

        jobs = [site.submit() for _ in range(20)]
        for number in range(2000):
            sockets.append(send_by_hand(site.http, f"GET /jobs/{held}?wait=600"))
            if number % 50 == 0:
                assert answer_on(send_by_hand(site.http, "GET /health/live")).status_code == 200
        until(lambda: site.http.get("/health").is_success)
        jobs += [site.submit() for _ in range(20)]
        until(lambda: all(site.get(job)["finished_at"] for job in jobs))
        assert [site.outcomes(job) for job in jobs] == [["succeeded"]] * 40
        assert answer_on(send_by_hand(site.http, "GET /health/live")).status_code == 200
        most_descriptors = process.num_fds()

        site.http.post(f"/jobs/{held}/cancel")
        answers = [answer_on(connection) for connection in sockets]
    served = sum(answer.is_success for answer in answers)
    print(f"{served} of 2,000 waits were served, with {most_descriptors} descriptors")
    assert served == 2000 if hard_limit > 1024 else 400 < served < 1000
    assert all(answer.is_success or refusal(answer, 503, "overloaded") for answer in answers)
    assert "Too many open files" not in server.log and "Traceback" not in server.log
