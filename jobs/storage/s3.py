"""Clips in an S3 bucket. Endpoint and credentials come from boto3's usual variables."""

import base64
import hashlib
import logging
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO
from urllib.parse import urlsplit

from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError, ParamValidationError

from ...spec.errors import CannotServe
from ..errors import StoreBroken, StoreUnavailable
from .s3_clients import S3Clients

log = logging.getLogger(__name__)

PART_BYTES = 16 << 20
"""A file of this size or more goes up in parts. S3 allows 10,000 of them, which is 156 GiB."""
_KEYS_A_LISTING = 1000
# These come with a status of 4xx, but a later try may succeed.
_TRANSIENT = {
    "BadDigest",
    "ExpiredToken",
    "IncompleteBody",
    "NoSuchUpload",
    "QuotaExceeded",
    "RequestTimeout",
}


class S3Store:
    """A store in an S3 bucket. `FolderStore` has the same methods, apart from links and parts."""

    call_seconds = 70
    """A call that gets no answer fails by itself within this time."""

    def __init__(self, url: str, public_url: str | None) -> None:
        parts = urlsplit(url)
        self._bucket = parts.netloc
        self._prefix = f"{parts.path.strip('/')}/".lstrip("/")
        try:
            self._clients = S3Clients(public_url)
        except (BotoCoreError, ValueError) as error:
            raise CannotServe(f"The AWS_* settings are not usable: {error}") from None
        endpoint = self._clients.quick.meta.endpoint_url
        self.location = f"s3://{self._bucket}/{self._prefix} at {endpoint}"

    def create(self) -> None:
        """Make the bucket if there is none."""
        with self._calling():
            try:
                self._clients.quick.head_bucket(Bucket=self._bucket)
            except ClientError as error:
                if _status(error) == 403:  # A policy that is limited to the prefix forbids asking.
                    return
                if _status(error) != 404:
                    raise
                region = self._clients.quick.meta.region_name
                options: dict[str, Any] = {}
                if region not in ("us-east-1", "aws-global"):
                    options["CreateBucketConfiguration"] = {"LocationConstraint": region}
                self._clients.transfers.create_bucket(Bucket=self._bucket, **options)
                log.info("Created the bucket %s", self._bucket)

    def put(self, key: str, source: BinaryIO, content_type: str) -> None:
        start = source.tell()
        size = source.seek(0, os.SEEK_END) - start
        source.seek(start)
        with self._calling():
            if size < PART_BYTES:
                body = _body(source.read())
                self._clients.transfers.put_object(
                    **self._address(key), **body, ContentType=content_type
                )
            else:
                self._put_in_parts(key, source, math.ceil(size / PART_BYTES), content_type)

    def get(self, key: str, target: BinaryIO) -> bool:
        """Copy an object into a file. Returns False if there is none."""
        with self._calling():
            try:
                found = self._clients.transfers.get_object(**self._address(key))
            except ClientError as error:
                if _code(error) == "NoSuchKey" or self._hides_missing(key, error):
                    return False
                raise
            target.writelines(found["Body"].iter_chunks(1 << 20))
        return True

    def exists(self, key: str) -> bool:
        with self._calling():
            try:
                self._clients.quick.head_object(**self._address(key))
            except ClientError as error:
                if _status(error) == 404 or self._hides_missing(key, error):
                    return False
                raise
        return True

    def delete_prefix(self, prefix: str) -> None:
        """Delete the objects under a prefix, and the parts of any unfinished upload there."""
        with self._calling():
            while True:
                keys = self._list(prefix)
                for key in keys:
                    self._clients.quick.delete_object(Bucket=self._bucket, Key=key)
                if len(keys) < _KEYS_A_LISTING:
                    break
            with suppress(StoreBroken):
                self.abort_uploads(prefix)

    def abort_uploads(self, prefix: str) -> None:
        """Abort the unfinished uploads under a prefix.

        Raises `StoreBroken` if the store or its policy does not allow this.
        """
        with self._calling():
            listing = self._clients.quick.list_multipart_uploads(
                Bucket=self._bucket, Prefix=self._prefix + prefix
            )
            for upload in listing.get("Uploads", []):
                with suppress(self._clients.quick.exceptions.NoSuchUpload):
                    self._clients.quick.abort_multipart_upload(
                        Bucket=self._bucket, Key=upload["Key"], UploadId=upload["UploadId"]
                    )

    def presign(self, key: str, seconds: int, save_as: str | None = None) -> tuple[str, int]:
        """Return a link and the seconds for which it works. Temporary credentials shorten those."""
        with self._calling():
            return self._clients.sign(self._bucket, self._prefix + key, seconds, save_as)

    def _put_in_parts(self, key: str, source: BinaryIO, count: int, content_type: str) -> None:
        """Upload a large file in `count` parts, of which only one is in memory at a time."""
        with suppress(StoreBroken):  # An earlier try may have been cut off by an outage.
            self.abort_uploads(key)
        s3, upload = self._clients.transfers, self._address(key)
        started = s3.create_multipart_upload(**upload, ContentType=content_type)
        upload["UploadId"] = started["UploadId"]
        try:
            sent: list[Any] = []
            for number in range(1, count + 1):
                answer = s3.upload_part(
                    **upload, **_body(source.read(PART_BYTES)), PartNumber=number
                )
                sent.append({"PartNumber": number, "ETag": answer["ETag"]})
            s3.complete_multipart_upload(**upload, MultipartUpload={"Parts": sent})
        except BaseException:
            with suppress(BotoCoreError, ClientError):  # `delete_prefix` removes what is left.
                self._clients.quick.abort_multipart_upload(**upload)
            raise

    def _hides_missing(self, key: str, error: ClientError) -> bool:
        """Return whether a 403 only means that the object is missing.

        AWS answers so unless the caller may list the whole bucket.
        """
        return _status(error) == 403 and self._prefix + key not in self._list(key)

    def _list(self, prefix: str) -> list[str]:
        listing = self._clients.quick.list_objects_v2(
            Bucket=self._bucket, Prefix=self._prefix + prefix
        )
        return [entry["Key"] for entry in listing.get("Contents", [])]

    def _address(self, key: str) -> dict[str, Any]:
        return {"Bucket": self._bucket, "Key": self._prefix + key}

    @contextmanager
    def _calling(self) -> Iterator[None]:
        """Get ready for calls to the store, and turn their errors into ours."""
        try:
            self._clients.find_credentials()
            yield
        except (BotoCoreError, ClientError) as error:
            kind = StoreBroken if _is_permanent(error) else StoreUnavailable
            raise kind(f"The storage {self.location} fails: {error}") from error


def _body(data: bytes) -> dict[str, Any]:
    """Return an upload's arguments with an MD5, which all stores check and Object Lock needs."""
    digest = hashlib.md5(data, usedforsecurity=False).digest()
    return {"Body": data, "ContentMD5": base64.b64encode(digest).decode()}


def _is_permanent(error: BotoCoreError | ClientError) -> bool:
    if not isinstance(error, ClientError):
        return isinstance(error, NoCredentialsError | ParamValidationError)
    status = _status(error)
    refused = status == 501 or (status < 500 and status not in (408, 409, 429))
    return refused and _code(error) not in _TRANSIENT


def _status(error: ClientError) -> int:
    return error.response["ResponseMetadata"]["HTTPStatusCode"]


def _code(error: ClientError) -> str | None:
    return error.response["Error"].get("Code")
