"""Links that work without a key. S3 presigns its own, and we sign those to a folder's files."""

import hmac
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from ..db.database import Database
from ..errors import DatabaseBroken, DatabaseUnavailable, Forbidden, NotFound
from ..settings import Settings
from .marker import url_secret
from .s3 import S3Store
from .store import Store

# The secret is read again after this long, in case another database has been restored.
SECRET_CACHE_SECONDS = 1.0


class SignedLink(NamedTuple):
    url: str
    expires_at: datetime


class Links:
    """Signs and checks the links to stored files."""

    def __init__(self, settings: Settings, db: Database, store: Store) -> None:
        self._settings, self._db, self._store = settings, db, store
        self.own_url = "http://127.0.0.1:8000"
        """The address of this API, for links that are made outside a request, as in webhooks."""
        self._secret: bytes | None = None
        self._secret_read_at = 0.0

    def sign(self, key: str, base_url: str | None = None) -> SignedLink:
        """Return an absolute link to a stored file."""
        now, seconds = int(time.time()), self._settings.url_seconds
        if isinstance(self._store, S3Store):
            url, seconds = self._store.presign(key, seconds)
        else:
            base = (self._settings.public_url or base_url or self.own_url).rstrip("/")
            url = f"{base}/{self._path(key, now + seconds)}"
        return SignedLink(url, datetime.fromtimestamp(now + seconds, UTC))

    def public_path(self, route: str) -> str:
        """Return a route's path as clients see it, behind any prefix that a proxy removes."""
        return urlsplit(self._settings.public_url or "").path.rstrip("/") + route

    def sign_download(self, key: str, name: str) -> str:
        """Return a link for `<a download=name>` on a page at the API's root.

        Browsers obey that attribute only within one origin. So a folder's link is relative, and S3
        is asked to send the name itself.
        """
        seconds = self._settings.url_seconds
        if isinstance(self._store, S3Store):
            url, _ = self._store.presign(key, seconds, save_as=name)
            return url
        return self._path(key, int(time.time()) + seconds)

    def follow(self, key: str, expires: int, signature: str) -> Path:
        """Check a link that we have signed, and return its file."""
        expected = self._signature(key, expires).encode()
        if not hmac.compare_digest(signature.encode(errors="replace"), expected):
            raise Forbidden("This link's signature is wrong; use the job's output.url as it is")
        if expires < time.time():
            raise Forbidden("This link has expired; read the job again for a fresh one")
        if isinstance(self._store, S3Store) or not self._store.exists(key):
            raise NotFound("This clip has been deleted")
        return self._store.path(key)

    def _path(self, key: str, expires: int) -> str:
        return f"files/{key}?expires={expires}&signature={self._signature(key, expires)}"

    def _signature(self, key: str, expires: int) -> str:
        message = f"{expires}:{key}".encode(errors="replace")
        return hmac.digest(self._current_secret(), message, "sha256").hex()

    def _current_secret(self) -> bytes:
        moment = time.monotonic()
        if self._secret is None:
            self._secret, self._secret_read_at = url_secret(self._db), moment
        elif moment - self._secret_read_at > SECRET_CACHE_SECONDS:
            self._secret_read_at = float("inf")  # Other threads use the old one meanwhile.
            try:
                # Links play during an outage too.
                with suppress(DatabaseUnavailable, DatabaseBroken):
                    self._secret = url_secret(self._db)
            finally:
                self._secret_read_at = time.monotonic()
        return self._secret
