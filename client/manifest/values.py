"""Converts values as people and spreadsheets write them into those that a request takes.

What is not recognised is passed on as it is, for the request to refuse with its own message.
"""

import re
import unicodedata
from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import lru_cache
from typing import Any, Literal, get_args, get_origin

from ...spec.actions import ActionMode
from ...spec.controls import NVIDIA_KEYS
from ...spec.errors import InvalidRequest
from ...spec.jsontext import brief, load_json
from ...spec.request import JobRequest
from .names import CONTROLS

_NUMBER = re.compile(r"[+-]?([0-9]{1,30}([.,][0-9]{0,30})?|[.,][0-9]{1,30})(e[+-]?[0-9]{1,2})?")
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_SPREADSHEET_ERROR = re.compile(r"#(N/A|(REF|VALUE|DIV/0|NUM|NULL|SPILL|CALC)!|NAME\?)|nan", re.I)
# What a failed export, a repeated header, a row of sums or a shifted cell leaves as a prompt.
_NOT_A_PROMPT = re.compile(r"none|null|n/?a|prompt|total|sum|[ -@\[-`{-~]+", re.I)
_ACTION_MODES = {mode: mode for mode in get_args(ActionMode)} | {"wam": "policy"}
_BOOLEANS = {
    **dict.fromkeys(("1.0", "wahr", "vrai", "verdadero", "vero", "истина"), True),
    **dict.fromkeys(("0.0", "falsch", "faux", "falso", "ложь"), False),
}


def convert(field: str, value: Any, verbatim: bool = False) -> Any:
    """With `verbatim`, a text is not refused for looking like a mistake."""
    if verbatim and field in ("prompt", "negative_prompt", "id", "name"):
        is_text = isinstance(value, str) or (field == "prompt" and type(value) in (int, float))
        return str(value).strip() if is_text else value
    try:
        return _CONVERTERS[field](value) if field in _CONVERTERS else value
    except (ValueError, InvalidRequest) as error:
        raise InvalidRequest(f"{field}: {brief(value)} {error}") from None


def action_mode_of(value: object) -> str | None:
    """The action mode that a value names, as ours or as one of NVIDIA's `model_mode`."""
    return _ACTION_MODES.get(_plain(value)) if isinstance(value, str) else None


def _plain(text: str) -> str:
    return unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").strip().lower()


def _from_text(convert_text: Callable[[str], object]) -> Callable[[object], object]:
    remembered = lru_cache(1024)(lambda text: convert_text(_plain(text)))
    return lambda value: remembered(value) if isinstance(value, str) else value


@_from_text
def decimal(text: str) -> object:
    """No decimal field goes above 1,000, so a comma is always a decimal comma."""
    return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else text


def integer(value: object) -> object:
    if isinstance(value, float) and 2**53 <= abs(value) < float("inf"):
        raise ValueError("has lost its last digits; write it without a point or an exponent")
    if not isinstance(value, str) or not _NUMBER.fullmatch(text := _plain(value)):
        return value
    if _THOUSANDS.fullmatch(text):
        raise ValueError("may have decimals or thousands; write a whole number with digits only")
    number = Decimal(text.replace(",", "."))
    if "e" in text and abs(number) >= 10**11:  # Spreadsheets round numbers this large.
        raise ValueError("was rounded by a spreadsheet; format the column as text and retype it")
    return int(number) if number % 1 == 0 else value


@_from_text
def _boolean(text: str) -> object:
    return _BOOLEANS.get(text, text)


@_from_text
def _keyword(text: str) -> object:
    return text


def _size(value: object) -> object:
    if isinstance(value, dict) and value.keys() == {"W", "H"}:
        return f"{value['W']}x{value['H']}"
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return value
    text = _plain(str(value))
    if tier := re.fullmatch(r"(\d+)([.,]0+)? ?p?", text):
        return f"{tier[1]}p"
    return re.sub(r"\s*[x*\N{MULTIPLICATION SIGN}\N{CYRILLIC SMALL LETTER HA}]\s*", "x", text)


def _aspect_ratio(value: object) -> object:
    # A spreadsheet takes 16:9 for the time 16:09:00, and 16,9 for the number 16.9.
    ratio = re.fullmatch(r"0*(\d+) ?[:,./x] ?0*(\d+)(:00)?", _plain(str(value)))
    return f"{ratio[1]}:{ratio[2]}" if ratio else value


@_from_text
def _numbers(text: str) -> object:
    parts = re.split(r"\s*[,;]\s*|\s+", text.strip("[]() "))
    return tuple(map(decimal, parts))


def _text(value: object) -> object:
    if isinstance(value, str) and _SPREADSHEET_ERROR.fullmatch(value := value.strip()):
        raise ValueError("marks a missing value; fill it in")
    return value


def _name(value: object) -> object:
    try:
        return _text(value)
    except ValueError as error:
        raise ValueError(f"{error}, or pass --verbatim") from None


def _either_prompt(value: object) -> object:
    text = _name(value)
    if isinstance(text, str) and re.match(r'\{\s*"', text):
        try:
            load_json(text)
        except InvalidRequest as error:  # It would be taken for plain text.
            raise ValueError(
                f"starts as a structured prompt. {error}. --verbatim takes it as text"
            ) from None
    return text


def _prompt(value: object) -> object:
    prompt = _either_prompt(value)
    if isinstance(prompt, str) and _NOT_A_PROMPT.fullmatch(prompt):
        raise ValueError("does not describe a clip; fill it in, remove the row, or pass --verbatim")
    return prompt


def _metadata(value: object) -> object:
    if not isinstance(value, str):
        return value
    return load_json(value) if value.startswith("{") else {"metadata": value}


def _object(value: object) -> object:
    return load_json(value) if isinstance(value, str) else value


def _lora(value: object) -> object:
    if isinstance(value, str) and not value.lstrip().startswith("{"):
        return {"name": value.strip()}
    return _object(value)


def _by_type() -> Iterator[tuple[str, Callable[[object], object]]]:
    converters = {
        int: integer,
        float: decimal,
        bool: _boolean,
        Literal: _keyword,
        tuple: _numbers,
    }
    for name, field in JobRequest.model_fields.items():
        kind: Any = field.annotation
        while get_args(kind) and get_origin(kind) not in converters:
            kind = get_args(kind)[0]
        if converter := converters.get(get_origin(kind) or kind):
            yield name, converter


_CONVERTERS: dict[str, Callable[[object], object]] = dict(_by_type()) | {
    "id": _name,
    "name": _name,
    "prompt": _prompt,
    "negative_prompt": _either_prompt,
    "size": _size,
    "aspect_ratio": _aspect_ratio,
    "num_outputs": integer,
    "model_mode": _keyword,
    "action": _text,
    "state": _numbers,
    "metadata": _metadata,
    "lora": _lora,
    "action_mode": lambda value: action_mode_of(value) or value,
    "controls": _object,
}


def control_in(field: str, value: Any) -> dict[str, Any]:
    """The controls in a cell, by kind. `field` is `controls`, or the name of one control."""
    try:
        if isinstance(value, str) and value.startswith("{"):
            value = load_json(value)
    except InvalidRequest as error:
        raise InvalidRequest(f"{field}: {error}") from None
    if field == "controls":
        if not (isinstance(value, dict) and all(isinstance(one, dict) for one in value.values())):
            raise InvalidRequest(
                f'controls: {brief(value)} is not like {{"depth": {{"input": "depth.mp4"}}}}'
            )
        return value
    if isinstance(value, str):
        return {CONTROLS[field]: {"input": value}}
    if not isinstance(value, dict):
        raise InvalidRequest(f"{field}: {brief(value)} is neither a video's path nor an object")
    given = {NVIDIA_KEYS.get(key, key): item for key, item in value.items() if item is not None}
    return {CONTROLS[field]: given}
