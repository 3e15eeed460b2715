"""Clips in an S3 bucket. Endpoint and credentials come from boto3's usual variables."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, BinaryIO
from urllib.parse import urlsplit

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError, ParamValidationError

from ...spec.errors import CannotServe
from ..errors import StoreAway, StoreBroken

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

log = logging.getLogger(__name__)


# These come with a status of 400 or 403, but a later try may succeed.
_PASSING = {"RequestTimeout", "IncompleteBody", "ExpiredToken", "QuotaExceeded"}


class S3Store:
    call_seconds = 70
    """A call that gets no answer fails by itself within this time."""

    def __init__(self, url: str, public_url: str | None) -> None:
        parts = urlsplit(url)
        self._bucket = parts.netloc
        self._prefix = f"{parts.path.strip('/')}/".lstrip("/")
        try:
            session = boto3.Session()
            self._uploads = _client(session, read_timeout=30, tries=2)
            self._quick = _client(session, read_timeout=3, tries=1)
            # A signature covers the host, so it must be made for the one that clients dial.
            self._signer = _client(session, endpoint=public_url) if public_url else self._quick
        except (BotoCoreError, ValueError) as error:
            raise CannotServe(f"The AWS_* settings are not usable: {error}") from None
        self.location = f"s3://{self._bucket}/{self._prefix} at {self._quick.meta.endpoint_url}"

    def create(self) -> None:
        """Make the bucket if there is none."""
        with self._reporting():
            try:
                self._quick.head_bucket(Bucket=self._bucket)
            except ClientError as error:
                if not _is_missing(error):
                    raise
                region = self._quick.meta.region_name
                place: dict[str, Any] = {}
                if region not in ("us-east-1", "aws-global"):
                    place["CreateBucketConfiguration"] = {"LocationConstraint": region}
                self._uploads.create_bucket(Bucket=self._bucket, **place)
                log.info("Created the bucket %s", self._bucket)

    def put(self, key: str, source: BinaryIO, content_type: str) -> None:
        # One request: a multipart upload that is cut off leaves parts that no listing shows.
        with self._reporting():
            self._uploads.put_object(
                Bucket=self._bucket, Key=self._prefix + key, Body=source, ContentType=content_type
            )

    def get(self, key: str, target: BinaryIO) -> bool:
        with self._reporting():
            try:
                found = self._uploads.get_object(Bucket=self._bucket, Key=self._prefix + key)
            except self._uploads.exceptions.NoSuchKey:
                return False
            target.writelines(found["Body"].iter_chunks(1 << 20))
        return True

    def exists(self, key: str) -> bool:
        with self._reporting():
            try:
                self._quick.head_object(Bucket=self._bucket, Key=self._prefix + key)
            except ClientError as error:
                if _is_missing(error):
                    return False
                raise
        return True

    def delete_prefix(self, prefix: str) -> None:
        with self._reporting():
            listing = self._quick.list_objects_v2(Bucket=self._bucket, Prefix=self._prefix + prefix)
            for entry in listing.get("Contents", []):
                self._quick.delete_object(Bucket=self._bucket, Key=entry["Key"])

    def presign(self, key: str, seconds: int) -> str:
        with self._reporting():
            target = {"Bucket": self._bucket, "Key": self._prefix + key}
            return self._signer.generate_presigned_url("get_object", target, ExpiresIn=seconds)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (BotoCoreError, ClientError) as error:
            kind = StoreBroken if _is_permanent(error) else StoreAway
            raise kind(f"The storage {self.location} fails: {error}") from error


def _client(
    session: boto3.Session, endpoint: str | None = None, read_timeout: int = 3, tries: int = 1
) -> "S3Client":
    config = Config(
        signature_version="s3v4",
        connect_timeout=3,
        read_timeout=read_timeout,
        retries={"mode": "standard", "total_max_attempts": tries},
    )
    return session.client("s3", endpoint_url=endpoint, config=config)


def _is_permanent(error: BotoCoreError | ClientError) -> bool:
    if not isinstance(error, ClientError):
        return isinstance(error, NoCredentialsError | ParamValidationError)
    status, code = error.response["ResponseMetadata"]["HTTPStatusCode"], error.response["Error"]
    return status < 500 and status not in (408, 409, 429) and code.get("Code") not in _PASSING


def _is_missing(error: ClientError) -> bool:
    return error.response["ResponseMetadata"]["HTTPStatusCode"] == 404
