"""Turns the image or video that a request starts from into an upload, however it was given."""

import json
import os
import re
import stat
import threading
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO
from urllib.parse import unquote

from fastapi import Request
from starlette.datastructures import UploadFile

from ...jobs.auth.keys import Identity
from ...jobs.service import JobService
from ...jobs.storage import uploads
from ...spec.errors import InvalidRequest
from ...spec.jsontext import brief, check_json
from ...spec.upload import Upload
from ..capacity import in_tenant_thread
from ..fetching import LimitedWriter, decode_data_url, scheme_of
from ..forms import LongText, temporary_file
from ..uploads import in_decoder_thread, naming_field, store_upload, store_url
from .values import Fields, as_object

REFERENCE_FIELDS = ("input_reference", "image_reference", "video_reference")
_URL_KEYS = ("image_url", "video_url")
_FOLLOW_NO_LINK = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_MAX_AROUND_URL = 1000
# Decoding a long text takes several times its size in memory, so one thread does it at a time.
_DECODING_LONG_TEXT = threading.Lock()


@dataclass(frozen=True)
class MediaReference:
    """An image or video as a call gave it, and the field that held it."""

    field: str
    source: UploadFile | str
    """A file or long text that came with the request, a URL, a path or an upload's id."""

    async def upload(self, http: Request, service: JobService, caller: Identity) -> Upload:
        """Store the file unless it is an upload already, and return the upload."""
        with naming_field(self.field):
            return await self._upload(http, service, caller)

    async def _upload(self, http: Request, service: JobService, caller: Identity) -> Upload:
        source, settings = self.source, service.settings
        if isinstance(source, str) and uploads.is_id(source):
            [known] = await in_tenant_thread(
                http, uploads.require, service.db, caller.tenant.name, [source]
            )
            return known
        if isinstance(source, UploadFile) and not isinstance(source, LongText):
            return await in_decoder_thread(
                http, partial(store_upload, service, caller, source.file)
            )
        if isinstance(source, str) and scheme_of(source):
            return await store_url(http, service, caller, source)
        with temporary_file() as file:
            writer = LimitedWriter(file, settings.max_upload_bytes)

            def copy_and_store() -> Upload:
                if isinstance(source, LongText):
                    with _DECODING_LONG_TEXT:
                        decode_data_url(_data_url_in(self.field, source), writer)
                else:
                    _copy_local_file(source, settings.allowed_local_media_path, writer)
                file.flush()
                return store_upload(service, caller, file)

            return await in_decoder_thread(http, copy_and_store)


def take_reference(fields: Fields) -> MediaReference | None:
    """Remove the reference from the fields and return it, if there is one."""
    given = {name: fields.pop(name) for name in (*REFERENCE_FIELDS, "input") if name in fields}
    if len(given) > 1:
        raise InvalidRequest(f"{' and '.join(given)}: Cosmos 3 starts from one input; send one")
    if not given:
        return None
    name, value = given.popitem()
    return reference_to(name, value)


def reference_to(field: str, value: object) -> MediaReference:
    """Read a field's value as a reference, or raise `InvalidRequest`."""
    return MediaReference(field, _source(field, value))


def _source(name: str, value: object) -> UploadFile | str:
    """Unwrap the file or text from the lists and objects that clients put around it."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        value = as_object(name, f'{{"value": {value}}}')["value"]
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, dict) and len(value) == 1:
        [(key, inner)] = value.items()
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


def _data_url_in(name: str, field: LongText) -> bytes:
    """Return the `data:` URL that a long text must be, alone or inside a little JSON.

    Only the JSON around the URL is parsed. A text of millions of values would take gigabytes.
    """
    text = field.text()
    if text[:5].lower() == b"data:":
        return text
    if quoted := re.search(b'"data:', text[:_MAX_AROUND_URL], re.IGNORECASE):
        start, end = quoted.start(), text.find(b'"', quoted.end()) + 1
        if end and len(text) - end < _MAX_AROUND_URL:
            around = text[:start] + b'"data:"' + text[end:]
            with suppress(ValueError):
                if _source(name, around.decode()) == "data:":
                    url: str = json.loads(text[start:end])
                    return url.encode()
    raise InvalidRequest(f"This text has {len(text):,} bytes, and is not one data: URL")


def _copy_local_file(url: str, folder: Path | None, writer: LimitedWriter) -> None:
    if folder is None:
        raise InvalidRequest(
            f"{brief(url)} is no http(s) or data: URL, and the server reads no local files; send "
            "the file itself, or start the server with --allowed-local-media-path"
        )
    is_url = url.startswith("file://")
    name = unquote(url.removeprefix("file://").removeprefix("localhost")) if is_url else url
    with _open_inside(folder, name) as file:
        while chunk := file.read(1 << 20):
            writer.write(chunk)


def _open_inside(folder: Path, name: str) -> BinaryIO:
    """Open a regular file that lies inside the folder.

    Every failure gets the same message, so that nobody learns what lies outside the folder.
    """
    with suppress(OSError, ValueError, RuntimeError):
        root = folder.resolve(strict=True)
        parts = Path(name).resolve(strict=True).relative_to(root).parts
        # Open each part without following links, in case one was made after the check above.
        descriptor = os.open(root, os.O_RDONLY)
        for part in parts:
            parent = descriptor
            try:
                descriptor = os.open(part, _FOLLOW_NO_LINK, dir_fd=parent)
            finally:
                os.close(parent)
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            return os.fdopen(descriptor, "rb")
        os.close(descriptor)
    raise InvalidRequest(f"{brief(name, 200)} is not a file inside --allowed-local-media-path")
