"""The image or video that a request starts from, whether sent or named. It becomes an upload."""

import asyncio
import base64
import binascii
import os
import ssl
import stat
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, BinaryIO, cast
from urllib.parse import unquote, unquote_to_bytes

import httpx
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import UploadFile

from ... import __version__
from ...jobs.auth.address_guard import AddressGuard, GuardedTransport
from ...jobs.service import JobService
from ...jobs.storage import uploads
from ...spec.errors import InvalidRequest
from ...spec.jsontext import brief, check_json
from ...spec.upload import Upload
from ..uploads import take_in
from ..wire import TooLarge
from .fields import Fields, as_object

_NAMES = ("input_reference", "image_reference", "video_reference")
_URL_KEYS = ("image_url", "video_url")
_FETCH_SECONDS = 120
_THROUGH_NO_LINK = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK


@dataclass(frozen=True)
class Reference:
    field: str
    source: UploadFile | str
    """A file that came with the request, a URL, a path or an upload's id."""

    async def upload(self, service: JobService, tenant: str, guard: AddressGuard) -> Upload:
        try:
            return await _upload(self.source, service, tenant, guard)
        except (InvalidRequest, TooLarge) as error:
            raise type(error)(f"{self.field}: {error.message.removeprefix('input: ')}") from None


def take_reference(fields: Fields) -> Reference | None:
    """Remove it from the fields."""
    given = {name: fields.pop(name) for name in (*_NAMES, "input") if name in fields}
    if len(given) > 1:
        raise InvalidRequest(f"{' and '.join(given)}: Cosmos 3 starts from one input; send one")
    return next((Reference(name, _source(name, value)) for name, value in given.items()), None)


def _source(name: str, value: object) -> UploadFile | str:
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        value = as_object(name, f'{{"value": {value}}}')["value"]
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, dict) and len(value) == 1:
        ((key, inner),) = value.items()
        if key == "file_id" and not (isinstance(inner, str) and uploads.is_id(inner)):
            raise InvalidRequest(f"{name}: file_id takes only an id from POST /uploads")
        if key in (*_URL_KEYS, "file_id"):
            value = inner.get("url") if isinstance(inner, dict) else inner
    if not isinstance(value, UploadFile | str):
        raise InvalidRequest(
            f'{name}: send one file, or one {{"image_url": URL}} or {{"video_url": URL}}'
        )
    check_json(value, (name,))
    return value


async def _upload(
    source: UploadFile | str, service: JobService, tenant: str, guard: AddressGuard
) -> Upload:
    if isinstance(source, UploadFile):
        return await take_in(service, tenant, source.file)
    if uploads.is_id(source):
        return (await run_in_threadpool(uploads.require, service.db, tenant, [source]))[0]
    settings = service.settings
    with tempfile.TemporaryFile() as file:
        copy = _Copy(file, settings.max_upload_bytes)
        match source[:6].partition(":")[0].lower():
            case "data":
                await run_in_threadpool(_decode, source, copy)
            case "http" | "https":
                await _fetch(source, guard, copy)
            case _:
                await run_in_threadpool(_read, source, settings.allowed_local_media_path, copy)
        file.flush()
        return await take_in(service, tenant, cast(BinaryIO, file))


@dataclass(frozen=True)
class _Copy:
    file: IO[bytes]
    limit: int

    def write(self, chunk: bytes) -> None:
        if self.file.tell() + len(chunk) > self.limit:
            raise TooLarge(f"The file is over the limit of {self.limit:,} bytes; use a smaller one")
        self.file.write(chunk)


def _decode(url: str, copy: _Copy) -> None:
    header, _, text = url.partition(",")
    try:
        data = unquote_to_bytes(text)
        copy.write(base64.b64decode(data) if header.lower().endswith(";base64") else data)
    except binascii.Error as error:
        raise InvalidRequest(f"The data: URL is not base64 ({error})") from None


async def _fetch(url: str, guard: AddressGuard, copy: _Copy) -> None:
    # Compressed answers are not unpacked, since a small one could fill the memory.
    headers = {"User-Agent": f"reelq/{__version__}", "Accept-Encoding": "identity"}
    client = httpx.AsyncClient(
        transport=GuardedTransport(guard),
        headers=headers,
        timeout=httpx.Timeout(30, connect=5),
        trust_env=False,
    )
    try:
        async with asyncio.timeout(_FETCH_SECONDS), client:
            response = await _follow(client, client.build_request("GET", url))
            if not response.is_success:
                raise InvalidRequest(f"The URL answered {response.status_code}; check it")
            async for chunk in response.aiter_raw():
                copy.write(chunk)
    except (TimeoutError, httpx.TimeoutException):
        raise InvalidRequest("The URL was too slow; send the file itself") from None
    except (httpx.ConnectError, ssl.SSLError) as error:
        raise InvalidRequest(f"No connection to the URL's host: {error}") from None
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError, OverflowError):
        # Their text may quote what the other side sent.
        raise InvalidRequest("The URL is not usable, or its host hung up; check it") from None


async def _follow(client: httpx.AsyncClient, request: httpx.Request) -> httpx.Response:
    """httpx's own redirects would read each body on the way into memory, however long."""
    for _ in range(client.max_redirects):
        response = await client.send(request, stream=True)
        if response.next_request is None:
            return response
        await response.aclose()
        request = response.next_request
    raise InvalidRequest("The URL redirects without end; check it")


def _read(url: str, folder: Path | None, copy: _Copy) -> None:
    if folder is None:
        raise InvalidRequest(
            f"{brief(url)} is no http(s) or data: URL, and the server reads no local files; send "
            "the file itself, or start the server with --allowed-local-media-path"
        )
    is_url = url.startswith("file://")
    name = unquote(url.removeprefix("file://").removeprefix("localhost")) if is_url else url
    with _open_inside(folder, name) as file:
        while chunk := file.read(1 << 20):
            copy.write(chunk)


def _open_inside(folder: Path, name: str) -> BinaryIO:
    """Every failure reads alike, so that nobody learns what lies outside the folder."""
    with suppress(OSError, ValueError, RuntimeError):
        root = folder.resolve(strict=True)
        parts = Path(name).resolve(strict=True).relative_to(root).parts
        # Step by step and through no link, in case one has been slipped in since.
        descriptor = os.open(root, os.O_RDONLY)
        for part in parts:
            parent = descriptor
            try:
                descriptor = os.open(part, _THROUGH_NO_LINK, dir_fd=parent)
            finally:
                os.close(parent)
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            return os.fdopen(descriptor, "rb")
        os.close(descriptor)
    raise InvalidRequest(f"{brief(name, 200)} is not a file inside --allowed-local-media-path")
