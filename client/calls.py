"""Packs any number of items into the bodies of calls that a server and a proxy will take."""

from collections.abc import Iterable, Iterator
from typing import Any

from pydantic_core import to_json

from ..spec.batch import MAX_ROWS_A_CALL

JSON = {"Content-Type": "application/json"}
# nginx takes 1 MiB by default. This leaves room for a call's other fields.
_BYTES_A_CALL = 768 << 10


def in_calls(items: Iterable[Any]) -> Iterator[list[bytes]]:
    """The items as JSON, in lists that each fit into one call."""
    some: list[bytes] = []
    size = 0
    for item in map(to_json, items):
        if len(some) == MAX_ROWS_A_CALL or (some and size + len(item) > _BYTES_A_CALL):
            yield some
            some, size = [], 0
        some.append(item)
        size += len(item)
    if some:
        yield some


def body_of(fields: dict[str, Any], name: str, items: list[bytes]) -> bytes:
    """A JSON object of `fields` and of the list `name`, whose items are JSON already."""
    return to_json(fields | {name: []}).removesuffix(b"]}") + b",".join(items) + b"]}"
