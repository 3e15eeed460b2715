"""Reads the file behind a caller's URL. A guard keeps private addresses out."""

import asyncio
import base64
import binascii
import ssl
from dataclasses import dataclass
from typing import IO

import httpx
from fastapi import Request

from .. import __version__
from ..jobs.auth.address_guard import GuardedTransport
from ..spec.errors import InvalidRequest
from .capacity import slot_of
from .dependencies import access_of
from .forms import unquote
from .wire import TooLarge

_FETCH_SECONDS = 120


@dataclass(frozen=True)
class LimitedWriter:
    """Writes to a file, and raises `TooLarge` before it would pass `limit` bytes."""

    file: IO[bytes]
    limit: int

    def write(self, chunk: bytes) -> None:
        if self.file.tell() + len(chunk) > self.limit:
            raise TooLarge(f"The file is over the limit of {self.limit:,} bytes; use a smaller one")
        self.file.write(chunk)


def scheme_of(text: str) -> str | None:
    """Return `http`, `https` or `data`, or None if the text is no such URL."""
    scheme, colon, _ = text[:6].lower().partition(":")
    return scheme if colon and scheme in ("http", "https", "data") else None


def decode_data_url(url: bytes, writer: LimitedWriter) -> None:
    """Write the content of a `data:` URL."""
    header, _, text = url.partition(b",")
    try:
        data = unquote(text)
        writer.write(base64.b64decode(data) if header.lower().endswith(b";base64") else data)
    except binascii.Error as error:
        raise InvalidRequest(f"The data: URL is not base64 ({error})") from None


async def fetch(url: str, http: Request, writer: LimitedWriter) -> None:
    """Download an http(s) URL, and count its bytes against the disk budget."""
    slot = slot_of(http)
    # Compressed answers are not unpacked, since a small one could fill the memory.
    headers = {"User-Agent": f"reelq/{__version__}", "Accept-Encoding": "identity"}
    client = httpx.AsyncClient(
        transport=GuardedTransport(access_of(http).guard()),
        headers=headers,
        timeout=httpx.Timeout(30, connect=5),
        trust_env=False,
    )
    try:
        async with asyncio.timeout(_FETCH_SECONDS), client:
            response = await _follow_redirects(client, client.build_request("GET", url))
            if not response.is_success:
                raise InvalidRequest(f"The URL answered {response.status_code}; check it")
            async for chunk in response.aiter_raw():
                slot.hold(slot.capacity.disk, writer.file.tell() + len(chunk))
                writer.write(chunk)
    except (TimeoutError, httpx.TimeoutException):
        raise InvalidRequest("The URL was too slow; send the file itself") from None
    except (httpx.ConnectError, ssl.SSLError) as error:
        raise InvalidRequest(f"No connection to the URL's host: {error}") from None
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError, OverflowError):
        # These errors may quote the host's answer, which the caller must not see.
        raise InvalidRequest("The URL is not usable, or its host hung up; check it") from None


async def _follow_redirects(client: httpx.AsyncClient, request: httpx.Request) -> httpx.Response:
    """Follow redirects without reading their bodies, which httpx would load at any length."""
    for _ in range(client.max_redirects):
        response = await client.send(request, stream=True)
        if response.next_request is None:
            return response
        await response.aclose()
        request = response.next_request
    raise InvalidRequest("The URL redirects without end; check it")
