"""Reads the values of vLLM-Omni's fields, which a form sends as text and JSON as they are."""

import re
from typing import Any

from ...spec.errors import InvalidRequest
from ...spec.jsontext import brief, load_json

Fields = dict[str, Any]
"""A call's fields as they were sent, before any is validated."""
PIXEL_SIZE = re.compile(r"([0-9]{1,9})x([0-9]{1,9})")


def as_number(value: object) -> float | None:
    """Read a decimal number without a sign. Return None for anything else."""
    if re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,20})?", str(value)):
        return float(str(value))
    return None


def as_tier(value: object) -> str:
    """Read a resolution such as `480` or `480p`."""
    return str(value).removesuffix("p") + "p"


def as_list(value: object) -> list[Any]:
    """Read a list that may be given as a list, as one value, or as `0,1` or `[0, 1]`."""
    if isinstance(value, str):
        return re.findall(r"[^\s,\[\]()]+", value)
    return value if isinstance(value, list) else [value]


def as_json(name: str, text: str) -> Any:
    """Parse a field's JSON, and name the field if it is broken."""
    try:
        return load_json(text)
    except InvalidRequest as error:
        raise InvalidRequest(f"{name}: {error}") from None


def as_object(name: str, value: object) -> Fields:
    """Read a field that holds a JSON object."""
    if isinstance(value, str):
        try:
            value = load_json(value)
        except InvalidRequest as error:
            raise InvalidRequest(f"{name[:60]}: this takes a JSON object. {error}") from None
    if not isinstance(value, dict):
        raise InvalidRequest(f"{name[:60]}: {brief(value)} is not a JSON object")
    return value
