"""Keeps URLs that users give us from reaching into the operator's network.

This is the defence against server-side request forgery (SSRF). A name is resolved once, and we
connect to the address that passed the check, so DNS rebinding cannot get around it.
"""

import contextlib
import functools
import socket
import ssl
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from typing import Self
from urllib.parse import urlsplit

import anyio
import httpx

from ...spec.errors import CannotServe, InvalidRequest

Address = IPv4Address | IPv6Address
Resolver = Callable[[str], list[str]]

_LOOPBACK = ("127.0.0.1", "::1")
_NAT64 = IPv6Network("64:ff9b::/96")
_PROTOCOL_ASSIGNMENTS = IPv4Network("192.0.0.0/24")  # Older Pythons class most of it as public.


class ForbiddenAddress(InvalidRequest):
    """The URL leads only to addresses that the operator has not opened."""


def system_resolver(host: str) -> list[str]:
    """Return a host's addresses from the system's DNS, without repeats."""
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


@dataclass(frozen=True)
class _Exemption:
    """A host name or network that the operator has opened, on one port or on all."""

    target: str | IPv4Network | IPv6Network
    port: int | None = None

    @classmethod
    def parse(cls, entry: str) -> Self:
        with contextlib.suppress(ValueError):
            return cls(ip_network(entry, strict=False))
        with contextlib.suppress(ValueError):
            parts = urlsplit(f"//{entry}")
            if parts.hostname and parts.netloc == entry and not set(entry) & set("*@ "):
                address = _parse_address(parts.hostname)
                return cls(
                    ip_network(address) if address else _normalised(parts.hostname), parts.port
                )
        raise CannotServe(
            f"REELQ_WEBHOOK_ALLOW: {entry!r} is not an address, a network or a host name; "
            "write entries such as 10.0.0.0/8 or hooks.internal:8080, with commas between"
        )

    def covers(self, host: str, port: int, address: Address) -> bool:
        named = self.target == host if isinstance(self.target, str) else address in self.target
        return named and self.port in (None, port)


@dataclass(frozen=True)
class AddressGuard:
    """Permits public addresses, and those that the operator lists."""

    exemptions: tuple[_Exemption, ...] = ()
    resolver: Resolver = system_resolver

    def allowing(self, entries: Iterable[str]) -> Self:
        """Return a copy that also permits these addresses, networks or names, with optional
        ports."""
        return replace(self, exemptions=(*self.exemptions, *map(_Exemption.parse, entries)))

    def check(self, url: str, field: str) -> None:
        """Refuse a URL whose host is known to be forbidden without a DNS query."""
        try:
            host, port = _host_and_port(httpx.URL(url))
        except (httpx.InvalidURL, UnicodeError) as error:
            raise InvalidRequest(f"{field}: this is not a usable URL ({error})") from None
        if literal := _parse_address(host):
            known: tuple[str, ...] = (str(literal),)
        elif host == "localhost" or host.endswith(".localhost"):
            known = _LOOPBACK
        else:
            return
        try:
            self._permitted(host, port, known)
        except ForbiddenAddress as error:
            raise ForbiddenAddress(f"{field}: {error}") from None

    def resolve(self, url: httpx.URL) -> list[str]:
        """Return the addresses that may be dialled for this URL. It blocks on DNS."""
        host, port = _host_and_port(url)
        return self._permitted(host, port, self.resolver(url.raw_host.decode("ascii")))

    def _permitted(self, host: str, port: int, addresses: Iterable[str]) -> list[str]:
        permitted = []
        for text in addresses:
            address = _unmapped(ip_address(text))
            is_exempt = any(exemption.covers(host, port, address) for exemption in self.exemptions)
            if is_exempt or _is_public(address):
                permitted.append(str(address))
        if not permitted:
            raise ForbiddenAddress(
                f"{host} is a private, loopback or link-local address; use a public one, or "
                "have the operator list it in REELQ_WEBHOOK_ALLOW"
            )
        return permitted


class GuardedTransport(httpx.AsyncHTTPTransport):
    """An httpx transport that dials only what the guard permits, and never a proxy.

    Every request is checked, so a client that follows redirects stays under the guard.
    """

    def __init__(self, guard: AddressGuard) -> None:
        # httpx pools connections by address, so reusing one could skip another name's TLS check.
        super().__init__(verify=_tls(), limits=httpx.Limits(max_keepalive_connections=0))
        self._guard = guard

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        try:
            # With a limiter of its own, a hung look-up takes no thread from other work.
            addresses = await anyio.to_thread.run_sync(
                self._guard.resolve,
                request.url,
                abandon_on_cancel=True,
                limiter=anyio.CapacityLimiter(1),
            )
        except (OSError, UnicodeError) as error:
            raise httpx.ConnectError(f"the name does not resolve: {error}") from error
        for address in addresses[:-1]:
            with contextlib.suppress(httpx.ConnectError, httpx.ConnectTimeout):
                return await super().handle_async_request(_pinned(request, address))
        return await super().handle_async_request(_pinned(request, addresses[-1]))


def is_loopback(host: str) -> bool:
    try:
        return _unmapped(ip_address(host)).is_loopback
    except ValueError:
        return _normalised(host) == "localhost"


@functools.cache
def _tls() -> ssl.SSLContext:
    return httpx.create_ssl_context()


def _pinned(request: httpx.Request, address: str) -> httpx.Request:
    """Return the request addressed to `address`. Its Host header and TLS name stay the same."""
    name = request.url.raw_host.decode("ascii").removesuffix(".")
    return httpx.Request(
        request.method,
        request.url.copy_with(host=address),
        headers=request.headers,
        stream=request.stream,
        extensions={**request.extensions, "sni_hostname": name},
    )


def _normalised(host: str) -> str:
    return host.lower().removesuffix(".")


def _host_and_port(url: httpx.URL) -> tuple[str, int]:
    default_port = 443 if url.scheme == "https" else 80
    return _normalised(url.raw_host.decode("ascii")), url.port or default_port


def _parse_address(host: str) -> Address | None:
    with contextlib.suppress(ValueError):
        return ip_address(host)
    with contextlib.suppress(OSError, ValueError):
        return IPv4Address(socket.inet_aton(host))  # Resolvers also take 127.1 and 0x7f000001.
    return None


def _unmapped(address: Address) -> Address:
    """Return the IPv4 address that an IPv6 one stands for, or else the address itself."""
    if isinstance(address, IPv6Address) and address.ipv4_mapped:
        return address.ipv4_mapped
    return address


def _is_public(address: Address) -> bool:
    if isinstance(address, IPv6Address):
        if address in _NAT64:
            return _is_public(IPv4Address(address.packed[-4:]))
        if address.sixtofour or address.is_site_local:
            return False
    special = address.is_multicast or address.is_reserved or address in _PROTOCOL_ASSIGNMENTS
    return address.is_global and not special
