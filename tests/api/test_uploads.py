import hashlib
import io

import httpx
import pytest

from reelq.jobs.auth import keys
from reelq.jobs.errors import StoreUnavailable
from reelq.jobs.storage import garbage, uploads
from reelq.spec.errors import InvalidRequest
from reelq.spec.upload import Source
from support.api import http_to, refusal, service_of
from support.receiver import Receiver, reply
from support.samples import image
from support.service import QUICK
from support.service_fixtures import cluster_is_slow


def send(http, content):
    return http.post("/uploads", files={"file": ("any name.bin", content)})


def test_a_file_is_stored_once_a_tenant_and_is_that_tenants_alone(job_service):
    alice, bob = (http_to(job_service, keys.create(job_service.db, name)[1]) for name in "ab")
    hers, again, his = (send(http, image()).json() for http in (alice, alice, bob))
    assert hers == again == {"id": hers["id"], "bytes": len(image()), "width": 64, "height": 48}
    assert hers["id"].startswith("image_") and his["id"] != hers["id"]
    with job_service.db.connect() as connection:
        assert len(connection.execute(uploads.uploads.select()).all()) == 2
    assert alice.post("/jobs", json=QUICK | {"input": hers["id"]}).status_code == 202
    assert "no upload" in refusal(bob.post("/jobs", json=QUICK | {"input": hers["id"]}), 422)


@pytest.mark.parametrize("content", [b"", b"\0 not a picture"])
def test_an_attachment_is_any_file_and_comes_back_as_it_was(job_service, content):
    alice, bob = (http_to(job_service, keys.create(job_service.db, name)[1]) for name in "ab")
    file, again = (alice.post("/attachments", files={"file": ("a", content)}).json() for _ in "12")
    assert file == again
    assert (file["bytes"], file["sha256"]) == (len(content), hashlib.sha256(content).hexdigest())
    answer = alice.get(f"/uploads/{file['id']}", follow_redirects=False)
    if answer.is_redirect:
        answer = httpx.get(answer.headers["location"])
    assert (answer.status_code, answer.content) == (200, content)
    refusal(bob.get(f"/uploads/{file['id']}"), 404)
    assert "-F file=@" in refusal(alice.post("/attachments", data={"file": "text"}), 422)


def test_what_is_no_usable_file_is_refused_and_not_stored(new_site):
    def endless():
        yield b'--x\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
        yield from [bytes(1 << 16)] * 64

    with service_of(new_site("embedded", max_upload_mb=0.01)) as service:
        http, form = http_to(service), {"Content-Type": "multipart/form-data; boundary=x"}
        assert "empty" in refusal(send(http, b""), 422, "invalid_input")
        assert "no image or video" in refusal(send(http, b"text"), 422, "invalid_input")
        assert "10,000 bytes" in refusal(send(http, bytes(10_001)), 413)
        assert "limit" in refusal(http.post("/uploads", content=endless(), headers=form), 413)
        assert "-F file=@" in refusal(http.post("/uploads", files={"image": image()}), 422)
        assert "takes a form" in refusal(http.post("/uploads", content=image()), 422)
        assert "cannot be read" in refusal(http.post("/uploads", content=b"?", headers=form), 422)
        assert not service.store.path("uploads").exists()


def add(queue, content):
    file = uploads.Content.of("default", io.BytesIO(content))
    return uploads.add(queue.db, queue.store, file, "image", Source(64, 48)).id


def stored(queue):
    garbage.sweep(queue.db, queue.store)
    return {path.read_bytes() for path in queue.store.path("uploads").glob("*/*")}


def test_an_upload_expires_only_once_no_job_names_it(queue):
    used, unused = add(queue, b"used"), add(queue, b"unused")
    job = queue.submit(input=used)
    queue.service.cancel(job.id, None)
    assert uploads.expire(queue.db, 3600) == 0
    assert (uploads.expire(queue.db, -1), stored(queue)) == (1, {b"used"})
    with pytest.raises(InvalidRequest, match="may have expired"):
        queue.submit(input=unused)
    queue.service.delete(job.id, None)
    assert (uploads.expire(queue.db, -1), stored(queue)) == (1, set())


def test_a_file_sent_again_has_its_old_id_and_outlives_the_second_sweep(queue):
    first = add(queue, b"file")
    uploads.expire(queue.db, -1)
    assert stored(queue) == set()
    assert add(queue, b"file") == first
    queue.sql("UPDATE garbage SET due_at = '2000-01-01 00:00:00'")
    assert stored(queue) == {b"file"}


def test_a_file_whose_row_was_never_written_is_swept(queue, monkeypatch):
    def put_and_time_out(*arguments, put=queue.store.put):
        put(*arguments)
        raise StoreUnavailable("The answer was lost")

    monkeypatch.setattr(queue.store, "put", put_and_time_out)
    with pytest.raises(StoreUnavailable):
        add(queue, b"file")
    assert stored(queue) == {b"file"}
    queue.sql("UPDATE garbage SET due_at = '2000-01-01 00:00:00'")
    assert stored(queue) == set()


@cluster_is_slow
def test_a_tenant_reads_its_own_upload_back_as_an_attachment(job_service):
    alice, bob = (http_to(job_service, keys.create(job_service.db, name)[1]) for name in "ab")
    path = f"/uploads/{send(alice, image()).json()['id']}"
    answer = alice.get(path, follow_redirects=False)
    if answer.is_redirect:
        answer = httpx.get(answer.headers["Location"], trust_env=False)
    assert answer.content == image()
    assert answer.headers["Content-Disposition"].startswith("attachment")
    refusal(bob.get(path), 404)
    refusal(alice.get("/uploads/%00"), 404)


@pytest.mark.parametrize("database", ["sqlite"])
def test_a_url_is_fetched_only_where_the_guard_allows(new_queue, receiver):
    queue = new_queue(webhook_allow=f"127.0.0.1:{receiver.port}")
    http = http_to(queue.service, keys.create(queue.db, "a")[1])
    receiver.answer = lambda received: reply(body=image())
    assert http.post("/uploads", data={"url": receiver.url}).json() == send(http, image()).json()
    with Receiver() as other:
        assert "WEBHOOK_ALLOW" in refusal(http.post("/uploads", data={"url": other.url}), 422)
        assert other.received == []
    assert "http(s) URL" in refusal(http.post("/uploads", data={"url": "start.png"}), 422)
