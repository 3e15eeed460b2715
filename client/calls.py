"""Packs any number of items into the bodies of calls that a server and a proxy will take."""

from collections.abc import Iterable, Iterator
from typing import Any

from pydantic_core import to_json

from ..spec.batch import MAX_ROWS_A_CALL

JSON = {"Content-Type": "application/json"}
# nginx takes 1 MiB by default. This leaves room for a call's other fields.
_MAX_BYTES_PER_CALL = 768 << 10


def in_calls(items: Iterable[Any]) -> Iterator[list[bytes]]:
    """Yield the items as JSON, in lists that each fit into one call."""
    call: list[bytes] = []
    size = 0
    for item in map(to_json, items):
        if len(call) == MAX_ROWS_A_CALL or (call and size + len(item) > _MAX_BYTES_PER_CALL):
            yield call
            call, size = [], 0
        call.append(item)
        size += len(item)
    if call:
        yield call


def body_of(fields: dict[str, Any], name: str, items: list[bytes]) -> bytes:
    """Return a JSON object of `fields` and of the list `name`, whose items are JSON already."""
    return to_json(fields | {name: []}).removesuffix(b"]}") + b",".join(items) + b"]}"
