"""An export in an S3 bucket, which the caller's own AWS settings give access to.

Each object has its SHA-256 in its metadata, so that checking an export downloads nothing.
"""

import base64
import hashlib
import os
import secrets
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import boto3
from boto3.exceptions import Boto3Error
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from ...spec.errors import InvalidRequest, ReelqError
from .destination import LOCK, STAGING, Destination, sha256_of

MAX_PUT_BYTES = 5 << 30
_S3_ERRORS = (Boto3Error, BotoCoreError, ClientError)
_RENEW_SECONDS = 2.0
LEASE_SECONDS = 10.0
_POLL_SECONDS = 0.1


class Bucket(Destination):
    """A prefix of a bucket. Staged files wait on the local disk until they are moved."""

    def __init__(self, bucket: str, prefix: str) -> None:
        self._bucket = bucket
        self._prefix = f"{prefix}/" if prefix else ""

    def __str__(self) -> str:
        return f"s3://{self._bucket}/{self._prefix}"

    @contextmanager
    def locked(self) -> Iterator[None]:
        # By default boto3 sends a checksum as an HTTP trailer, which GCS and others reject.
        config = Config(
            connect_timeout=10,
            max_pool_connections=32,
            retries={"mode": "standard"},
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        # EKS and ECS set AWS_REGION, which boto3 does not read.
        region = os.environ.get("AWS_DEFAULT_REGION") or os.environ.get("AWS_REGION") or None
        try:
            self._s3 = boto3.Session(region_name=region).client("s3", config=config)
            self._lock = _BucketLock(self._s3, self._bucket, self._prefix + LOCK, str(self))
            with tempfile.TemporaryDirectory(prefix="reelq-export-") as scratch, self._lock.held():
                self._scratch = Path(scratch)
                (self._scratch / STAGING).mkdir()
                yield
        except _S3_ERRORS as error:
            raise ReelqError(
                f"Cannot write {self}: {error}. Check the bucket's name and your AWS_* settings"
            ) from None
        except OSError as error:
            raise ReelqError(f"Cannot write {error.filename or self}: {error.strerror}") from None

    def local(self, staged: str) -> Path:
        return self._scratch / staged

    def names(self, folder: str = "") -> list[str]:
        prefix = f"{self._prefix}{folder}/" if folder else self._prefix
        paginator = self._s3.get_paginator("list_objects_v2")
        pages = paginator.paginate(Bucket=self._bucket, Prefix=prefix, Delimiter="/")
        keys = pages.search("[Contents[].Key, CommonPrefixes[].Prefix][]")
        names = {key.removeprefix(self._prefix).rstrip("/") for key in keys if key}
        return sorted(names - {folder})

    def digest(self, name: str) -> str | None:
        if digest := sha256_of(self.local(name)):
            return digest
        with suppress(FileNotFoundError), self._as_file_not_found(name):
            if digest := self._s3.head_object(**self._address(name))["Metadata"].get("sha256"):
                return digest
            content = hashlib.sha256()  # Another program has put the object there.
            for chunk in self._s3.get_object(**self._address(name))["Body"].iter_chunks(1 << 20):
                content.update(chunk)
            return content.hexdigest()
        return None

    def open(self, name: str) -> BinaryIO:
        with suppress(FileNotFoundError):
            return self.local(name).open("rb")
        file = tempfile.TemporaryFile(dir=self._scratch)  # noqa: SIM115 (the caller closes it)
        try:
            with self._as_file_not_found(name):
                self._s3.download_fileobj(**self._address(name), Fileobj=file)
        except BaseException:
            file.close()
            raise
        file.seek(0)
        return file

    def move(self, name: str, to: str) -> None:
        if self.local(name).exists():
            self._upload(self.local(name), to)
            self.local(name).unlink()
        elif name != to:
            self.copy(name, to)
            self.delete(name)

    def copy(self, name: str, to: str) -> None:
        if self.local(name).exists():
            self._upload(self.local(name), to)
        else:
            self._s3.copy_object(**self._address(to), CopySource=self._address(name))

    def delete(self, name: str) -> None:
        self.local(name).unlink(missing_ok=True)
        self._s3.delete_object(**self._address(name))

    def _upload(self, path: Path, name: str) -> None:
        options: dict[str, Any] = {"Metadata": {"sha256": sha256_of(path)}}
        if path.stat().st_size > MAX_PUT_BYTES:
            return self._s3.upload_file(str(path), **self._address(name), ExtraArgs=options)
        with path.open("rb") as file:
            # With this checksum, the store refuses an upload that was damaged on the way.
            md5 = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).digest()
            file.seek(0)
            options["ContentMD5"] = base64.b64encode(md5).decode()
            self._s3.put_object(**self._address(name), Body=file, **options)

    def _address(self, name: str) -> Any:
        """Return the arguments that name an object, after checking that the lock is still held."""
        self._lock.check()
        return {"Bucket": self._bucket, "Key": self._prefix + name}

    @contextmanager
    def _as_file_not_found(self, name: str) -> Iterator[None]:
        try:
            yield
        except ClientError as error:
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            # AWS answers 403 for a missing object, unless the caller may list the whole bucket.
            if status == 404 or (status == 403 and not self._is_listed(name)):
                raise FileNotFoundError from None
            raise

    def _is_listed(self, name: str) -> bool:
        key = self._prefix + name
        listing = self._s3.list_objects_v2(Bucket=self._bucket, Prefix=key, MaxKeys=1)
        return any(entry["Key"] == key for entry in listing.get("Contents", []))


class _BucketLock:
    """Lets one export at a time write under a prefix of a bucket.

    An export writes a lock object of its own, and then lists all of them. It goes ahead only if it
    sees no other. Of two that start together, at least one sees the other, so this needs no
    conditional write, which not every store has.
    """

    def __init__(self, s3: Any, bucket: str, lock: str, destination: str) -> None:
        self._s3, self._bucket = s3, bucket
        self._prefix = lock
        self._destination = destination
        self._key = f"{lock}-{secrets.token_hex(8)}"
        self._renewing = threading.Lock()
        self._renewed_at, self._is_lost = 0.0, False

    @contextmanager
    def held(self) -> Iterator[None]:
        self._clear_stale_locks()
        done = threading.Event()

        def keep_renewing() -> None:
            while not done.wait(_RENEW_SECONDS):
                with suppress(*_S3_ERRORS):
                    self._renew()

        thread = threading.Thread(target=keep_renewing, name="lease", daemon=True)
        try:
            self._write_lock()
            self._wait_for_rivals()
            thread.start()
            yield
        finally:
            done.set()
            if thread.is_alive():
                thread.join()
            with suppress(*_S3_ERRORS):
                self._s3.delete_object(Bucket=self._bucket, Key=self._key)

    def check(self) -> None:
        """Raise an error if another export has taken over, as it may after a long pause."""
        if time.monotonic() - self._renewed_at > LEASE_SECONDS / 2:
            self._renew()
        if self._is_lost:
            raise InvalidRequest(f"Another export has begun to write to {self._destination}")

    def _clear_stale_locks(self) -> None:
        """Delete the locks that crashes have left. A live export keeps rewriting its own."""
        found, deadline = self._list_locks(), time.monotonic() + LEASE_SECONDS
        while found and time.monotonic() < deadline:
            time.sleep(_RENEW_SECONDS / 4)
            now = self._list_locks()
            if not now.items() <= found.items():
                raise self._in_use_error()
            found = now
        for key in found:
            self._s3.delete_object(Bucket=self._bucket, Key=key)

    def _wait_for_rivals(self) -> None:
        """Settle a tie: the export with the lowest key waits, and the others give up."""
        deadline = time.monotonic() + _RENEW_SECONDS
        while rivals := self._list_locks().keys() - {self._key}:
            if min(rivals) < self._key or time.monotonic() > deadline:
                raise self._in_use_error()
            time.sleep(_POLL_SECONDS)

    def _renew(self) -> None:
        with self._renewing:
            if self._is_lost or self._key not in self._list_locks():
                self._is_lost = True
            else:
                self._write_lock()

    def _write_lock(self) -> None:
        began = time.monotonic()
        self._s3.put_object(Bucket=self._bucket, Key=self._key, Body=b"%d" % time.time_ns())
        self._renewed_at = began

    def _list_locks(self) -> dict[str, str]:
        """Return the ETag of each lock object, by its key."""
        listed = self._s3.list_objects_v2(Bucket=self._bucket, Prefix=self._prefix)
        return {lock["Key"]: lock["ETag"] for lock in listed.get("Contents", [])}

    def _in_use_error(self) -> InvalidRequest:
        return InvalidRequest(f"Another export is writing to {self._destination}; wait for it")
