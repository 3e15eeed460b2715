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
    """The server's keys, trusted origins and address guards.

    Creating it raises `CannotServe` if the settings would open a keyless server to strangers.
    """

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
        """Return the guard for callers' URLs. It allows loopback only if all callers are local."""
        if self._loopback_only and not self.keyring.is_required():
            return self._local_guard
        return self._guard

    def foreign_header(self, headers: Headers) -> str | None:
        """Return the header, if any, which shows that another site may have sent the request."""
        host, origin = headers.get("host"), headers.get("origin")
        if host and not self._is_own_host(host):
            return f"Host {brief(host)}"
        if origin is None or origin in self.origins:
            return None
        origin_host = origin.partition("://")[2].lower()
        if origin_host and origin_host in (host, self._public.netloc):
            return None
        return f"Origin {brief(origin)}"

    def _is_own_host(self, host: str) -> bool:
        """Return False for a name that a stranger could point at this server (DNS rebinding)."""
        if host.startswith("["):  # This is an IPv6 address.
            name = host[1:].partition("]")[0]
        else:
            name = host.partition(":")[0].lower()
        if name in self._names or is_loopback(name):
            return True
        if self._loopback_only:
            return False
        try:
            ip_address(name)
        except ValueError:
            return "." not in name or name.endswith(_PRIVATE_DOMAINS)
        return True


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
        if keyring.known_to_be_required:
            return
        header = self._access.foreign_header(headers)
        if header and not await run_in_threadpool(keyring.is_required):
            raise Forbidden(
                f"{header} is foreign to this server, which has no keys. Make a key with "
                "`reelq keys create`, set REELQ_PUBLIC_URL to the address that you use, or "
                "add your page's origin to REELQ_CORS_ORIGINS"
            )
