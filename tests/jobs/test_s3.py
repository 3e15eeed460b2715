"""The S3 store under a narrow IAM policy and over https, and the links that it signs for AWS."""

import io
import os
import random
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qs, urlsplit

import pytest
from botocore.awsrequest import AWSResponse
from botocore.httpsession import URLLib3Session
from urllib3 import HTTPResponse

from reelq.jobs.errors import StoreBroken, StoreUnavailable
from reelq.jobs.settings import Settings
from reelq.jobs.storage import s3
from reelq.jobs.storage.links import Links
from reelq.jobs.storage.s3 import S3Store
from support.queues import Queue

SMALLEST_PART = 5 << 20
LARGE = random.Random(0).randbytes(2 * SMALLEST_PART + 7)


@pytest.fixture
def store(strict_store, monkeypatch):
    monkeypatch.setattr(s3, "PART_BYTES", SMALLEST_PART)
    return S3Store(strict_store.storage_url, None)


@pytest.fixture
def unfinished(seaweed, strict_store):
    """Counts the uploads whose parts the store still holds."""
    bucket, prefix = strict_store.storage_url.removeprefix("s3://").split("/")
    list_uploads = seaweed.client().list_multipart_uploads
    return lambda: len(list_uploads(Bucket=bucket, Prefix=f"{prefix}/").get("Uploads", []))


def read(store, key):
    target = io.BytesIO()
    return target.getvalue() if store.get(key, target) else None


def test_the_guides_policy_is_enough_to_start_and_to_keep_files(strict_store, tmp_path):
    queue = Queue(tmp_path, storage_url=strict_store.storage_url)
    store = queue.store
    assert (store.exists("jobs/a.mp4"), read(store, "jobs/a.mp4")) == (False, None)
    store.put("jobs/a.mp4", io.BytesIO(b"clip"), "video/mp4")
    assert (store.exists("jobs/a.mp4"), read(store, "jobs/a.mp4")) == (True, b"clip")
    store.delete_prefix("jobs/a.")
    assert not store.exists("jobs/a.mp4")
    queue.service.close()


@pytest.mark.parametrize("denied", [{"s3:GetObject"}, {"s3:GetObject", "s3:ListBucket"}])
def test_an_object_that_may_not_be_read_is_not_taken_for_missing(strict_store, store, denied):
    store.put("a.mp4", io.BytesIO(b"clip"), "video/mp4")
    strict_store.denied = denied
    for call in (store.exists, lambda key: read(store, key)):
        with pytest.raises(StoreBroken):
            call("a.mp4")


@pytest.mark.parametrize("denied", [set(), {"s3:ListBucketMultipartUploads"}])
def test_a_large_file_goes_up_in_parts(strict_store, store, unfinished, denied):
    strict_store.denied = denied  # A policy from before uploads had parts lacks this.
    store.put("a.mp4", io.BytesIO(LARGE), "video/mp4")
    assert sum("partNumber" in query for _, query in strict_store.requests) == 3
    assert read(store, "a.mp4") == LARGE and unfinished() == 0
    store.delete_prefix("a.")
    assert not store.exists("a.mp4")


def test_no_parts_outlive_an_upload_that_fails(strict_store, store, unfinished):
    def fail_to_put(key, *, can_abort):
        strict_store.fails = lambda method, query: (
            query.get("partNumber") == ["2"] or (method == "DELETE" and not can_abort)
        )
        with pytest.raises(StoreUnavailable):
            store.put(key, io.BytesIO(LARGE), "video/mp4")
        strict_store.fails = lambda method, query: False

    fail_to_put("aborted.mp4", can_abort=True)
    assert unfinished() == 0 and not store.exists("aborted.mp4")
    fail_to_put("retried.mp4", can_abort=False)
    fail_to_put("swept.mp4", can_abort=False)
    assert unfinished() == 2
    store.put("retried.mp4", io.BytesIO(LARGE), "video/mp4")
    assert unfinished() == 1
    store.delete_prefix("swept.")
    assert unfinished() == 0 and store.exists("retried.mp4")


@pytest.fixture
def aws(monkeypatch, tmp_path):
    """Returns a store at AWS's own addresses. Nothing is sent: a stub answers every request."""

    def answer(session, request):
        """The bucket is in me-central-1, and other regions redirect to it."""
        status = 200 if "/me-central-1/" in request.headers["Authorization"].decode() else 301
        headers = {"x-amz-bucket-region": "me-central-1"}
        return AWSResponse(
            request.url, status, headers, HTTPResponse(io.BytesIO(), preload_content=False)
        )

    def store(bucket="clips", **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return S3Store(f"s3://{bucket}/reelq", None)

    monkeypatch.setattr(URLLib3Session, "send", answer)
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "none"))
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "key")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    return store


def host_and_region(store):
    link = urlsplit(store.presign("a.mp4", 60)[0])
    return link.netloc, parse_qs(link.query)["X-Amz-Credential"][0].split("/")[2]


@pytest.mark.parametrize("variable", ["AWS_REGION", "AWS_DEFAULT_REGION"])
@pytest.mark.parametrize(("bucket", "start"), [("clips", "clips.s3"), ("my.clips", "s3")])
def test_links_are_signed_for_the_regions_own_host(aws, variable, bucket, start):
    store = aws(bucket, **{variable: "me-central-1"})
    assert host_and_region(store) == (f"{start}.me-central-1.amazonaws.com", "me-central-1")


@pytest.mark.parametrize("variables", [{}, {"AWS_REGION": "eu-west-1"}])
def test_links_follow_a_bucket_that_is_in_another_region(aws, variables):
    store = aws(**variables)
    assert store.exists("installations/marker")  # Every process asks this when it starts.
    assert host_and_region(store) == ("clips.s3.me-central-1.amazonaws.com", "me-central-1")


def test_credentials_that_appear_after_the_start_are_found(aws, monkeypatch, tmp_path):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    store = aws(AWS_SHARED_CREDENTIALS_FILE=str(tmp_path / "credentials"))
    with pytest.raises(StoreBroken, match="Unable to locate credentials"):
        store.exists("a.mp4")
    keys = "[default]\naws_access_key_id = late\naws_secret_access_key = secret\n"
    (tmp_path / "credentials").write_text(keys)
    assert store.exists("a.mp4") and "X-Amz-Credential=late" in store.presign("a.mp4", 60)[0]


def test_another_stores_links_keep_its_address(aws):
    store = aws(AWS_ENDPOINT_URL="https://store.example", AWS_REGION="auto")
    assert host_and_region(store) == ("store.example", "auto")


@pytest.mark.parametrize("minutes", [20, 600])
def test_a_link_promises_no_more_time_than_its_credentials_have(aws, minutes):
    now = datetime.now(UTC)
    expiry = now + timedelta(minutes=minutes)
    store = aws(AWS_SESSION_TOKEN="token", AWS_CREDENTIAL_EXPIRATION=expiry.isoformat())
    _, promised = Links(Settings(), None, store).sign("a.mp4")
    assert promised <= expiry
    assert abs(promised - min(expiry, now + timedelta(hours=1))) < timedelta(minutes=2)
