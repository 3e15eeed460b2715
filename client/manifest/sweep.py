"""Fills `{NAME}` in a prompt with every combination of the values that `--vary` gives."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ...spec.batch import MAX_ID_CHARACTERS
from ...spec.errors import InvalidRequest
from ...spec.jsontext import brief, check_json

MAX_COMBINATIONS = 1_000_000

_NAME = r"[^\W\d][\w-]{0,59}"
_PLACEHOLDER = re.compile(rf"\{{({_NAME})\}}")


class Sweep:
    def __init__(self, vary: Mapping[str, Any]) -> None:
        self.values = {name: _checked(name, values) for name, values in sorted(vary.items())}
        self.seen: set[str] = set()
        """The names of all placeholders in the prompts so far, whether or not they have values."""

    def combinations(self, prompt: object) -> Iterator[dict[str, str]]:
        """One for each row that the prompt becomes. It has only the names that the prompt has."""
        text = (
            json.dumps(prompt, ensure_ascii=False, default=str)
            if isinstance(prompt, dict)
            else prompt
        )
        found = placeholders(text) if isinstance(text, str) else set()
        self.seen |= found
        used = {name: values for name, values in self.values.items() if name in found}
        if (count := math.prod(map(len, used.values()))) > MAX_COMBINATIONS:
            raise InvalidRequest(
                f"prompt: --vary makes {count:,} rows of it; the limit is {MAX_COMBINATIONS:,}"
            )
        return (dict(zip(used, each, strict=True)) for each in itertools.product(*used.values()))


def placeholders(text: str) -> set[str]:
    return set(_PLACEHOLDER.findall(text))


def fill(prompt: Any, values: Mapping[str, str]) -> Any:
    """Other braces stay as they are, and so do any that a value brings."""
    if isinstance(prompt, str) and re.match(r'\s*\{\s*"', prompt):  # A structured prompt as text.
        values = {name: json.dumps(each, ensure_ascii=False)[1:-1] for name, each in values.items()}
    return _map_texts(prompt, lambda text: _PLACEHOLDER.sub(lambda m: values.get(m[1], m[0]), text))


def id_for(row_id: str, values: Mapping[str, str]) -> str:
    """Stored batches depend on this. It does not change when other values are added."""
    tail = "".join(f"/{name}={value}" for name, value in values.items())
    if len(row_id + tail) <= MAX_ID_CHARACTERS:
        return row_id + tail
    digest = hashlib.sha256((row_id + tail).encode()).hexdigest()[:16]
    return f"{row_id[: MAX_ID_CHARACTERS - 17]}/{digest}"


def _map_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(key): _map_texts(each, change) for key, each in value.items()}
    if isinstance(value, list):
        return [_map_texts(each, change) for each in value]
    return change(value) if isinstance(value, str) else value


def _checked(name: str, values: Any) -> list[str]:
    if not re.fullmatch(_NAME, name):
        raise InvalidRequest(f"vary: {brief(name)} cannot be a name; use a word, such as color")
    if isinstance(values, str) or not (texts := [str(value) for value in values]):
        raise InvalidRequest(f"vary: {name} needs a list of values")
    check_json(texts, ("vary", name))
    return list(dict.fromkeys(texts))
