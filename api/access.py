"""Decides who may call this server, and which addresses it may call for them."""

import socket
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ..jobs.auth import keys
from ..jobs.auth.address_guard import AddressGuard, is_loopback
from ..jobs.errors import Forbidden
from ..jobs.service import JobService
from ..spec.errors import CannotServe, ReelqError
from ..spec.jsontext import brief
from .errors import error_response

# Nobody on the internet can register a name that ends in one of these.
_PRIVATE_DOMAINS = (".local", ".internal", ".home.arpa")


class Access:
    def __init__(self, service: JobService, host: str, no_auth: bool) -> None:
        settings = service.settings
        admin_secret = settings.admin_key.get_secret_value() if settings.admin_key else None
        self.keyring = keys.Keyring(service.db, admin_secret)
        self._loopback_only = is_loopback(host)
        if not (self.keyring.is_required() or self._loopback_only or no_auth):
            raise CannotServe(
                f"This server has no keys, so on {host} anyone on the network could use it. Make "
                "one with `reelq keys create` or set REELQ_ADMIN_KEY; on a network that you "
                "trust, pass --no-auth"
            )
        self.origins = settings.cors_origins.split()
        if "*" in self.origins and not self.keyring.is_required():
            raise CannotServe(
                "REELQ_CORS_ORIGINS is *, and this server has no keys, so any web page could use "
                "it. List your origins, or make a key with `reelq keys create`"
            )
        self._public = urlsplit(settings.public_url or "")
        self._names = {host.lower(), socket.gethostname().lower(), self._public.hostname} - {None}
        self._guard = AddressGuard().allowing(settings.webhook_allow.replace(",", " ").split())
        self._local_guard = self._guard.allowing(["127.0.0.0/8", "::1"])

    def guard(self) -> AddressGuard:
        """The guard for callers' URLs. It allows loopback only if every caller is local."""
        if self._loopback_only and not self.keyring.is_required():
            return self._local_guard
        return self._guard

    def foreign_header(self, headers: Headers) -> str | None:
        """The header, if any, that shows that another site's page may have sent this request."""
        host, origin = headers.get("host"), headers.get("origin")
        if host and not self._is_own(host):
            return f"Host {brief(host)}"
        own = (host or "", self._public.netloc)
        if origin is None or origin in self.origins:
            return None
        if origin.partition("://")[2].lower() not in filter(None, own):
            return f"Origin {brief(origin)}"
        return None

    def _is_own(self, host: str) -> bool:
        """False for a name that a stranger could point at this server (DNS rebinding)."""
        name = host[1:].partition("]")[0] if host[0] == "[" else host.partition(":")[0].lower()
        if name in self._names or is_loopback(name):
            return True
        if self._loopback_only:
            return False
        try:
            return bool(ip_address(name))
        except ValueError:
            return "." not in name or name.endswith(_PRIVATE_DOMAINS)


class OwnSiteOnly:
    """Middleware that keeps other sites' pages from using a keyless server through a browser."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] in ("http", "websocket"):
            try:
                await self._check(Headers(scope=scope))
            except ReelqError as error:
                return await error_response(scope, error)(scope, receive, send)
        await self._app(scope, receive, send)

    async def _check(self, headers: Headers) -> None:
        keyring = self._access.keyring
        if keyring.known_to_be_required or not (header := self._access.foreign_header(headers)):
            return
        if not await run_in_threadpool(keyring.is_required):
            raise Forbidden(
                f"{header} is foreign to this server, which has no keys. Make a key with "
                "`reelq keys create`, set REELQ_PUBLIC_URL to the address that you use, or "
                "add your page's origin to REELQ_CORS_ORIGINS"
            )
