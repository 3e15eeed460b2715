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
    """The values that `vary` gives to each name."""

    def __init__(self, vary: Mapping[str, Any]) -> None:
        self.values = {name: _checked(name, values) for name, values in sorted(vary.items())}
        self.seen: set[str] = set()
        """The names of all placeholders in the prompts so far, whether or not they have values."""

    def combinations(self, prompt: object) -> Iterator[dict[str, str]]:
        """Return the values for each row that the prompt becomes, of the names that it has."""
        if isinstance(prompt, dict):
            prompt = json.dumps(prompt, ensure_ascii=False, default=str)
        found = placeholders(prompt) if isinstance(prompt, str) else set()
        self.seen |= found
        used = {name: values for name, values in self.values.items() if name in found}
        count = math.prod(len(values) for values in used.values())
        if count > MAX_COMBINATIONS:
            raise InvalidRequest(
                f"prompt: --vary makes {count:,} rows of it; the limit is {MAX_COMBINATIONS:,}"
            )
        choices = itertools.product(*used.values())
        return (dict(zip(used, choice, strict=True)) for choice in choices)


def placeholders(text: str) -> set[str]:
    return set(_PLACEHOLDER.findall(text))


def fill(prompt: Any, values: Mapping[str, str]) -> Any:
    """Fill the placeholders. Other braces stay as they are, and so do any that a value brings."""
    if isinstance(prompt, str) and re.match(r'\s*\{\s*"', prompt):  # A structured prompt as text.
        values = {name: json.dumps(text, ensure_ascii=False)[1:-1] for name, text in values.items()}

    def value_for(placeholder: re.Match[str]) -> str:
        return values.get(placeholder[1], placeholder[0])

    return _map_texts(prompt, lambda text: _PLACEHOLDER.sub(value_for, text))


def id_for(row_id: str, values: Mapping[str, str]) -> str:
    """Return the id of one combination, which stays when other values are added.

    Stored batches depend on this, so it must not change.
    """
    tail = "".join(f"/{name}={value}" for name, value in values.items())
    if len(row_id + tail) <= MAX_ID_CHARACTERS:
        return row_id + tail
    digest = hashlib.sha256((row_id + tail).encode()).hexdigest()[:16]
    return f"{row_id[: MAX_ID_CHARACTERS - 17]}/{digest}"


def _map_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(key): _map_texts(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _checked(name: str, values: Any) -> list[str]:
    if not re.fullmatch(_NAME, name):
        raise InvalidRequest(f"vary: {brief(name)} cannot be a name; use a word, such as color")
    texts = [str(value) for value in values]
    if isinstance(values, str) or not texts:
        raise InvalidRequest(f"vary: {name} needs a list of values")
    check_json(texts, ("vary", name))
    return list(dict.fromkeys(texts))
