"""Converts values as people and spreadsheets write them into those that a request takes.

What is not recognised is passed on as it is, for the request to refuse with its own message.
"""

import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from functools import lru_cache
from typing import Any, get_args

from ...spec.actions import ActionMode
from ...spec.controls import NVIDIA_KEYS
from ...spec.errors import InvalidRequest
from ...spec.jsontext import brief, load_json
from ...spec.request import fields_with
from ...spec.traits import Trait
from .forms import FORMS, Form
from .names import CONTROLS

_Converter = Callable[[object], object]

_NUMBER = re.compile(r"[+-]?([0-9]{1,30}([.,][0-9]{0,30})?|[.,][0-9]{1,30})(e[+-]?[0-9]{1,2})?")
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_SPREADSHEET_ERROR = re.compile(r"#(N/A|(REF|VALUE|DIV/0|NUM|NULL|SPILL|CALC)!|NAME\?)|nan", re.I)
# A failed export, a repeated header, a row of sums or a shifted cell leaves such a prompt.
_NOT_A_PROMPT = re.compile(r"none|null|n/?a|prompt|total|sum|[ -@\[-`{-~]+", re.I)
_ACTION_MODES = {mode: mode for mode in get_args(ActionMode)} | {"wam": "policy"}
_BOOLEANS = {
    **dict.fromkeys(("1.0", "wahr", "vrai", "verdadero", "vero", "истина"), True),
    **dict.fromkeys(("0.0", "falsch", "faux", "falso", "ложь"), False),
}


def convert(field: str, value: Any, verbatim: bool = False) -> Any:
    """Convert a field's value. With `verbatim`, no text is refused for looking like a mistake."""
    if verbatim and field in ("prompt", "negative_prompt", "id", "name"):
        is_text = isinstance(value, str) or (field == "prompt" and type(value) in (int, float))
        return str(value).strip() if is_text else value
    try:
        return _CONVERTERS[field](value) if field in _CONVERTERS else value
    except (ValueError, InvalidRequest) as error:
        raise InvalidRequest(f"{field}: {brief(value)} {error}") from None


def action_mode_of(value: object) -> str | None:
    """Return the action mode that a value names, as ours or as NVIDIA's `model_mode`."""
    return _ACTION_MODES.get(_normalized(value)) if isinstance(value, str) else None


def _normalized(text: str) -> str:
    return unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").strip().lower()


def _from_text(convert_text: Callable[[str], object]) -> _Converter:
    """Make a converter that normalizes a text for `convert_text`, and passes other values on."""

    @lru_cache(1024)
    def convert_once(text: str) -> object:
        return convert_text(_normalized(text))

    return lambda value: convert_once(value) if isinstance(value, str) else value


@_from_text
def decimal(text: str) -> object:
    """Parse a decimal. No such field goes above 1,000, so a comma is always a decimal comma."""
    return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else text


def integer(value: object) -> object:
    """Parse a whole number, and refuse one that a spreadsheet has made ambiguous."""
    if isinstance(value, float) and 2**53 <= abs(value) < float("inf"):
        raise ValueError("has lost its last digits; write it without a point or an exponent")
    if not isinstance(value, str):
        return value
    text = _normalized(value)
    if not _NUMBER.fullmatch(text):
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
    text = _normalized(str(value))
    if tier := re.fullmatch(r"(\d+)([.,]0+)? ?p?", text):
        return f"{tier[1]}p"
    return re.sub(r"\s*[x*\N{MULTIPLICATION SIGN}\N{CYRILLIC SMALL LETTER HA}]\s*", "x", text)


def _aspect_ratio(value: object) -> object:
    # A spreadsheet takes 16:9 for the time 16:09:00, and 16,9 for the number 16.9.
    ratio = re.fullmatch(r"0*(\d+) ?[:,./x] ?0*(\d+)(:00)?", _normalized(str(value)))
    return f"{ratio[1]}:{ratio[2]}" if ratio else value


@_from_text
def _numbers(text: str) -> object:
    parts = re.split(r"\s*[,;]\s*|\s+", text.strip("[]() "))
    return tuple(map(decimal, parts))


def _text(value: object) -> object:
    if not isinstance(value, str):
        return value
    if _SPREADSHEET_ERROR.fullmatch(value.strip()):
        raise ValueError("marks a missing value; fill it in")
    return value.strip()


def _text_unless_verbatim(value: object) -> object:
    try:
        return _text(value)
    except ValueError as error:
        raise ValueError(f"{error}, or pass --verbatim") from None


def _prompt_or_negative(value: object) -> object:
    text = _text_unless_verbatim(value)
    if isinstance(text, str) and re.match(r'\{\s*"', text):
        try:
            load_json(text)
        except InvalidRequest as error:  # It would be taken for plain text.
            raise ValueError(
                f"starts as a structured prompt. {error}. --verbatim takes it as text"
            ) from None
    return text


def _prompt(value: object) -> object:
    prompt = _prompt_or_negative(value)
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


def _action_mode(value: object) -> object:
    return action_mode_of(value) or value


_BY_FORM: dict[Form, _Converter] = {
    Form.KEYWORD: _keyword,
    Form.INTEGER: integer,
    Form.DECIMAL: decimal,
    Form.SWITCH: _boolean,
    Form.INTERVAL: _numbers,
    Form.INTEGERS: _numbers,
    Form.DECIMALS: _numbers,
    Form.JSON: _object,
}
# These fields have spellings or mistakes of their own, or are a row's and not a request's.
_BY_NAME: dict[str, _Converter] = {
    "prompt": _prompt,
    "negative_prompt": _prompt_or_negative,
    "size": _size,
    "aspect_ratio": _aspect_ratio,
    "action_mode": _action_mode,
    "action": _text,
    "lora": _lora,
    "multiview": _object,
    "metadata": _metadata,
    "id": _text_unless_verbatim,
    "name": _text_unless_verbatim,
    "num_outputs": integer,
    "model_mode": _keyword,
}
_CONVERTERS = {
    name: _BY_FORM[form]
    for name, form in FORMS.items()
    if form is not Form.TEXT and name not in fields_with(Trait.READ_FROM_FILE)
} | _BY_NAME


def control_in(field: str, value: Any) -> dict[str, Any]:
    """Return the controls in a cell by kind, written in our form, in NVIDIA's or as a path.

    `field` is `controls`, or the name of one control.
    """
    try:
        if isinstance(value, str) and value.startswith("{"):
            value = load_json(value)
    except InvalidRequest as error:
        raise InvalidRequest(f"{field}: {error}") from None
    if field == "controls":
        if not (isinstance(value, dict) and all(isinstance(item, dict) for item in value.values())):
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
