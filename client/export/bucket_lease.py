"""Lets one export at a time write under a prefix of a bucket.

An export writes a lock object of its own, and then lists all of them. It goes ahead only if it sees
no other. Of two that start together, at least one sees the other, so this needs no conditional
write, which not every store has.
"""

import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from boto3.exceptions import Boto3Error
from botocore.exceptions import BotoCoreError, ClientError

from ...spec.errors import InvalidRequest

FAILURES = (Boto3Error, BotoCoreError, ClientError)
_RENEW_SECONDS = 2.0
_LEASE_SECONDS = 10.0
_POLL_SECONDS = 0.1


class Lease:
    def __init__(self, s3: Any, bucket: str, lock: str, destination: str) -> None:
        self._s3, self._bucket, self._lock, self._destination = s3, bucket, lock, destination
        self._key = f"{lock}-{secrets.token_hex(8)}"
        self._renewing = threading.Lock()
        self._renewed_at, self._is_lost = 0.0, False

    @contextmanager
    def held(self) -> Iterator[None]:
        self._clear_stale_locks()
        done = threading.Event()

        def keep_renewing() -> None:
            while not done.wait(_RENEW_SECONDS):
                with suppress(*FAILURES):
                    self._renew()

        thread = threading.Thread(target=keep_renewing, name="lease", daemon=True)
        try:
            self._sign()
            self._outlast_rivals()
            thread.start()
            yield
        finally:
            done.set()
            if thread.is_alive():
                thread.join()
            with suppress(*FAILURES):
                self._s3.delete_object(Bucket=self._bucket, Key=self._key)

    def check(self) -> None:
        """Call this before each request. After a long pause, another export may have taken over."""
        if time.monotonic() - self._renewed_at > _LEASE_SECONDS / 2:
            self._renew()
        if self._is_lost:
            raise InvalidRequest(f"Another export has begun to write to {self._destination}")

    def _clear_stale_locks(self) -> None:
        """A live export keeps rewriting its lock. One that stays the same was left by a crash."""
        found, deadline = self._locks(), time.monotonic() + _LEASE_SECONDS
        while found and time.monotonic() < deadline:
            time.sleep(_RENEW_SECONDS / 4)
            now = self._locks()
            if not now.items() <= found.items():
                raise self._taken()
            found = now
        for key in found:
            self._s3.delete_object(Bucket=self._bucket, Key=key)

    def _outlast_rivals(self) -> None:
        """Of several that have signed together, the one with the lowest key waits for the rest."""
        deadline = time.monotonic() + _RENEW_SECONDS
        while rivals := self._locks().keys() - {self._key}:
            if min(rivals) < self._key or time.monotonic() > deadline:
                raise self._taken()
            time.sleep(_POLL_SECONDS)

    def _renew(self) -> None:
        with self._renewing:
            self._is_lost = self._is_lost or self._key not in self._locks()
            if not self._is_lost:
                self._sign()

    def _sign(self) -> None:
        began = time.monotonic()
        self._s3.put_object(Bucket=self._bucket, Key=self._key, Body=b"%d" % time.time_ns())
        self._renewed_at = began

    def _locks(self) -> dict[str, str]:
        """The ETag of each lock object, by its key."""
        listed = self._s3.list_objects_v2(Bucket=self._bucket, Prefix=self._lock)
        return {lock["Key"]: lock["ETag"] for lock in listed.get("Contents", [])}

    def _taken(self) -> InvalidRequest:
        return InvalidRequest(f"Another export is writing to {self._destination}; wait for it")
