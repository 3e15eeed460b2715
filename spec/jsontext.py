"""Parses JSON from outside, and refuses what a database or tokenizer could not take."""

import json
import math
import re
from typing import Any

from .errors import InvalidRequest

MAX_DEPTH = 32

_UNSTORABLE = re.compile("[\x00\ud800-\udfff]")


def load_json(document: bytes | str) -> Any:
    """Parse a document and `check_json` it."""
    try:
        value = json.loads(document)
    except RecursionError:
        raise InvalidRequest(f"The JSON nests deeper than {MAX_DEPTH} levels; flatten it") from None
    except json.JSONDecodeError as error:
        raise InvalidRequest(
            f"The JSON is broken at line {error.lineno}, column {error.colno}: {error.msg}"
        ) from None
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"The JSON is not UTF-8 at byte {error.start}; send UTF-8") from None
    except ValueError:
        raise InvalidRequest("The JSON holds a number thousands of digits long") from None
    check_json(value)
    return value


def check_json(value: object, path: tuple[str | int, ...] = ()) -> None:
    """Refuse NaN, infinity, NUL, lone surrogates and deep nesting, naming where they stand."""
    if isinstance(value, str):
        if found := _UNSTORABLE.search(value):
            kind = "NUL" if found[0] == "\x00" else "a lone surrogate"
            raise InvalidRequest(
                f"{_place(path)}: character {found.start() + 1} is {kind} "
                f"(U+{ord(found[0]):04X}); remove it"
            )
    elif isinstance(value, float):
        if not math.isfinite(value):
            raise InvalidRequest(f"{_place(path)}: {json.dumps(value)} is not a finite number")
    elif isinstance(value, dict | list | tuple):
        if len(path) >= MAX_DEPTH:
            raise InvalidRequest(
                f"{_place(path[:1])}: nests deeper than {MAX_DEPTH} levels; flatten it"
            )
        entries = value.items() if isinstance(value, dict) else enumerate(value)
        for key, item in entries:
            if isinstance(key, str):
                check_json(key, path)
            check_json(item, (*path, key))


def as_text(value: object) -> str:
    """Return a string as it is, and any other value as JSON that people can read."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def brief(value: object, limit: int = 60) -> str:
    """Write a value as JSON that is short enough to quote in a message."""
    text = json.dumps(value, default=str)
    return text if len(text) <= limit else f"{text[:limit]}..."


def _place(path: tuple[str | int, ...]) -> str:
    return ".".join(str(part)[:60] for part in path) or "The JSON"
