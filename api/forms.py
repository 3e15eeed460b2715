"""Reads forms with little memory, and refuses one as soon as it is over a limit.

Starlette's parsers limit each field but not their sum, keep even a long `data:` URL in memory, and
garble the unescaped UTF-8 of `curl -d`.
"""

import re
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from tempfile import SpooledTemporaryFile
from typing import Any, BinaryIO, TypeVar, cast
from urllib.parse import unquote_to_bytes

from fastapi import Request
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.datastructures import FormData, UploadFile

from ..spec.errors import InvalidRequest
from ..spec.request import MAX_BODY_BYTES
from ..spec.views import MAX_VIEWS, VIEW_FILES
from .bodies import declared_length, memory_for, stream_body
from .capacity import in_tenant_thread, slot_of
from .wire import TooLarge

F = TypeVar("F", bound=UploadFile)

MAX_TEXT_BYTES = 4 << 20
MAX_LONG_TEXT_BYTES = 64 << 20
MAX_FIELDS = 1000
_MAX_FILES = 8
# One more than the views can have, so that a file of LiDAR gets its own refusal.
_MAX_REPEATED_FILES = len(VIEW_FILES) * MAX_VIEWS + 1
_IN_MEMORY_BYTES = 64 << 10


class LongText(UploadFile):
    """A text field that was too long for memory, such as a `data:` URL."""

    urlencoded = False

    def text(self) -> bytes:
        self.file.seek(0)
        raw = self.file.read()
        return _unquote_plus(raw) if self.urlencoded else raw


@asynccontextmanager
async def read_form(
    request: Request,
    file_bytes: int,
    long_fields: tuple[str, ...] = (),
    extra_file: str | None = None,
    repeated_file: str | None = None,
) -> AsyncIterator[FormData]:
    """Read a multipart or urlencoded form, and delete its files when the block ends.

    A field whose name starts with one of `long_fields` may come back as a `LongText`. The form may
    have one large file, another named `extra_file`, and all files of some views under the name
    `repeated_file`. `file_bytes` is for all of them together.
    """
    kind, options = parse_options_header(request.headers.get("content-type", ""))
    slot = slot_of(request)
    limit = file_bytes + MAX_BODY_BYTES
    match kind.lower():
        case b"multipart/form-data":
            reader: FormReader = MultipartReader(long_fields, options.get(b"boundary", b""))
        case b"application/x-www-form-urlencoded":
            reader = UrlencodedReader(long_fields)
            limit = min(limit, MAX_LONG_TEXT_BYTES)
        case _:
            raise InvalidRequest(
                "This route takes a form, as curl sends with -F or --form-string. "
                "POST /jobs takes JSON"
            )
    reader.extra_file, reader.repeated_file = extra_file, repeated_file
    declared = declared_length(request)
    if MAX_TEXT_BYTES < declared <= limit:  # Such a form must hold a file, so check for room now.
        slot.capacity.disk.require(slot.tenant, declared)
    with closing(reader):
        async for chunk in stream_body(request, limit):
            await in_tenant_thread(request, reader.write, chunk)
            slot.hold(slot.capacity.memory, reader.memory_bytes)
            slot.hold(slot.capacity.disk, reader.disk_bytes)
            if reader.repeated_files:  # A request's share of the descriptors is two.
                slot.hold(slot.capacity.requests, 1 + reader.repeated_files // 2)
        yield await in_tenant_thread(request, reader.finish)
    slot.hold(slot.capacity.disk, 0)


def form_body(properties: dict[str, Any], required: str | None = None) -> dict[str, Any]:
    """Return the `openapi_extra` of a route that calls `read_form`."""
    schema = {
        "type": "object",
        "properties": properties,
        "required": [required] if required else [],
    }
    content = {"multipart/form-data": {"schema": schema}}
    return {"requestBody": {"required": True, "content": content}}


def temporary_file() -> BinaryIO:
    """Return a temporary file that takes neither disk nor a descriptor while it is small."""
    return cast(BinaryIO, SpooledTemporaryFile(_IN_MEMORY_BYTES))


def unquote(text: bytes) -> bytes:
    """Undo percent-encoding in pieces. All at once, it takes 50 bytes of memory for each escape."""

    def pieces() -> Iterator[bytes]:
        start = 0
        while start < len(text):
            end = text.find(b"%", start + _IN_MEMORY_BYTES)
            end = len(text) if end < 0 else end
            yield unquote_to_bytes(text[start:end])
            start = end

    return b"".join(pieces())


def _unquote_plus(text: bytes) -> bytes:
    return unquote(text.replace(b"+", b" "))


def _is_on_disk(file: UploadFile) -> bool:
    return (file.size or 0) > _IN_MEMORY_BYTES


class FormReader:
    """Collects the fields that a parser finds, and holds them to the limits."""

    urlencoded = False
    extra_file: str | None = None
    repeated_file: str | None = None

    def __init__(self, long_fields: tuple[str, ...]) -> None:
        self.memory_bytes = self.repeated_files = self._text_bytes = 0
        self._long_fields = long_fields
        self._fields: list[tuple[str, bytearray | UploadFile]] = []
        self._files: list[UploadFile] = []

    @property
    def disk_bytes(self) -> int:
        return sum(file.size or 0 for file in self._files if _is_on_disk(file))

    def write(self, chunk: bytes) -> None:
        """Parse the next chunk of the body."""
        raise NotImplementedError

    def finish(self) -> FormData:
        """Return the form, once the whole body has been written."""
        for file in self._files:
            file.file.seek(0)
        return FormData(
            [
                (name, value if isinstance(value, UploadFile) else self._decode(value))
                for name, value in self._fields
            ]
        )

    def close(self) -> None:
        for file in self._files:
            with suppress(OSError):  # Closing flushes, which fails on a full disk.
                file.file.close()

    def _begin(self, name: bytes, filename: bytes | None = None) -> None:
        if len(self._fields) == MAX_FIELDS:
            raise InvalidRequest(f"The form has over {MAX_FIELDS} fields; send fewer")
        field = self._decode(name)
        value = bytearray() if filename is None else self._new_file(UploadFile, field, filename)
        self._fields.append((field, value))

    def _append(self, data: bytes) -> None:
        """Add data to the current field. Long text moves to a file, where that is allowed."""
        name, value = self._fields[-1]
        if isinstance(value, bytearray):
            if len(value) + len(data) <= _IN_MEMORY_BYTES or not name.startswith(self._long_fields):
                self._count_text(data)
                value.extend(data)
                return
            data = bytes(value) + data
            value = self._new_file(LongText, name, b"")
            value.urlencoded = self.urlencoded
            self._fields[-1] = name, value
        value.size = (value.size or 0) + len(data)
        if isinstance(value, LongText) and value.size > MAX_LONG_TEXT_BYTES:
            raise TooLarge(
                f"{name[:60]}: this text is over the limit of {MAX_LONG_TEXT_BYTES:,} bytes; "
                "send the file itself"
            )
        if self._is_second_large_file(name, value):
            raise InvalidRequest(f"{name[:60]}: this is the form's second file; send one")
        value.file.write(data)

    def _is_second_large_file(self, name: str, file: UploadFile) -> bool:
        """Return whether this file and another are both large. `extra_file` counts apart."""
        # The sizes are compared first, to spare most chunks a pass over all the fields.
        if not _is_on_disk(file) or self.disk_bytes == file.size:
            return False
        if self._is_repeated(name):
            return False
        is_extra = name == self.extra_file
        for other_name, other in self._fields:
            if other is file or not isinstance(other, UploadFile):
                continue
            if _is_on_disk(other) and (other_name == self.extra_file) == is_extra:
                return True
        return False

    def _is_repeated(self, name: str) -> bool:
        return name.removesuffix("[]") == self.repeated_file

    def _new_file(self, kind: type[F], name: str, filename: bytes) -> F:
        if self._is_repeated(name):
            self.repeated_files += 1
            if self.repeated_files > _MAX_REPEATED_FILES:
                raise InvalidRequest(
                    f"{name}: send at most two files for each of {MAX_VIEWS} views"
                )
        elif len(self._files) - self.repeated_files == _MAX_FILES:
            raise InvalidRequest(f"The form has over {_MAX_FILES} files; send one")
        file = kind(temporary_file(), size=0, filename=filename.decode(errors="replace"))
        self._files.append(file)
        return file

    def _count_text(self, data: bytes) -> None:
        self.memory_bytes += memory_for(data)
        self._text_bytes += len(data)
        if self._text_bytes > MAX_TEXT_BYTES:
            raise TooLarge(
                f"The form's text is over the limit of {MAX_TEXT_BYTES:,} bytes; send less, and "
                "send a file as a file, as curl does with -F name=@path"
            )

    def _decode(self, raw: bytes | bytearray) -> str:
        if self.urlencoded:
            raw = _unquote_plus(bytes(raw))
        try:
            return raw.decode()
        except UnicodeDecodeError:
            if self.urlencoded:
                raise InvalidRequest("The form is not UTF-8; send UTF-8") from None
            return raw.decode("latin-1")


class UrlencodedReader(FormReader):
    urlencoded = True

    def __init__(self, long_fields: tuple[str, ...]) -> None:
        super().__init__(long_fields)
        self._name: bytes | None = b""
        """The name that is being read, or None inside a value."""

    def write(self, chunk: bytes) -> None:
        for index, piece in enumerate(chunk.split(b"&")):
            if index > 0:  # An & came before this piece, so a new field begins.
                self._count_text(b"&")
                self._name = b""
            if self._name is not None:
                name, equals, piece = piece.partition(b"=")
                self._count_text(name)
                self._name += name
                if not equals:
                    continue
                self._begin(self._name)
                self._name = None
            self._append(piece)


class MultipartReader(FormReader):
    def __init__(self, long_fields: tuple[str, ...], boundary: bytes) -> None:
        super().__init__(long_fields)
        self._head = bytearray()
        callbacks: Any = {
            "on_part_begin": self._head.clear,
            "on_header_begin": lambda: self._add_to_head(b"\n"),
            "on_header_field": _sliced(self._add_to_head),
            "on_header_value": _sliced(self._add_to_head),
            "on_headers_finished": self._begin_part,
            "on_part_data": _sliced(self._append),
        }
        if not boundary:
            raise InvalidRequest("The form cannot be read: its Content-Type names no boundary")
        with _refusing_bad_multipart():
            self._parser = MultipartParser(boundary, callbacks)

    def write(self, chunk: bytes) -> None:
        with _refusing_bad_multipart():
            self._parser.write(chunk)

    def finish(self) -> FormData:
        with _refusing_bad_multipart():
            self._parser.finalize()
        return super().finish()

    def _add_to_head(self, data: bytes) -> None:
        self._count_text(data)
        self._head += data

    def _begin_part(self) -> None:
        disposition = re.search(rb"(?im)^content-disposition(.*)", self._head)
        _, options = parse_options_header(bytes(disposition[1]) if disposition else b"")
        if b"name" not in options:
            raise InvalidRequest("The form cannot be read: one of its parts has no name")
        self._begin(options[b"name"], options.get(b"filename"))


def _sliced(take: Callable[[bytes], None]) -> Callable[[bytes, int, int], None]:
    """Adapt a function of bytes to the parser's callbacks, which get a buffer and a range."""
    return lambda data, start, end: take(data[start:end])


@contextmanager
def _refusing_bad_multipart() -> Iterator[None]:
    try:
        yield
    except FormParserError:
        raise InvalidRequest("The form cannot be read: it is not valid multipart data") from None
