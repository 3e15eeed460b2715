"""Reads controls as manifests and flags write them: in our form, NVIDIA's, or a short one."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ...spec.controls import HINTS, NVIDIA_KEYS, input_name
from ...spec.errors import InvalidRequest
from ...spec.jsontext import brief, load_json
from .attachments import is_media, is_upload, is_url
from .columns import letters

_FILE_COLUMNS = {letters(input_name(hint)): hint for hint in HINTS}
_OPTION = re.compile(r"(.*),(weight|preset)=([^,]*)", re.DOTALL)


def take_controls(cells: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A row's controls, and its other cells."""
    controls: dict[str, Any] = {}
    others = {}
    for column, value in cells.items():
        if not (found := _controls_in(column, value)):
            others[column] = value
        elif twice := found.keys() & controls:
            raise InvalidRequest(f"controls: {brief(column)} gives {min(twice)} again; keep one")
        controls |= found
    return controls, others


def _controls_in(column: str, value: object) -> dict[str, Any]:
    """The controls that a cell gives. A label such as `depth: 3` or `edge: true` gives none."""
    name = letters(column)
    if name in _FILE_COLUMNS and isinstance(value, str):
        is_file = is_media(value.strip()) or is_upload(value) or is_url(value)
        return {_FILE_COLUMNS[name]: {"input": value}} if is_file else {}
    if name not in ("controls", *HINTS):
        return {}
    if isinstance(value, str) and value.startswith("{"):
        with suppress(InvalidRequest):
            value = load_json(value)
    if not isinstance(value, dict):
        return {}
    if name == "controls":
        objects = all(isinstance(each, dict) for each in value.values())
        return value if objects and not value.keys().isdisjoint(HINTS) else {}
    if value and value.keys().isdisjoint(NVIDIA_KEYS):
        return {}
    return {
        name: {NVIDIA_KEYS.get(key, key): each for key, each in value.items() if each is not None}
    }


def from_flags(flags: list[str]) -> dict[str, Any]:
    """Each is `KIND` or `KIND=FILE`, and may go on with `,weight=W` and `,preset=P`."""
    controls: dict[str, Any] = {}
    for flag in flags:
        rest, control = flag, {}
        while option := _OPTION.fullmatch(rest):
            rest, control[option[2]] = option[1], option[3]
        hint, _, file = rest.partition("=")
        if hint not in HINTS or hint in controls:
            raise InvalidRequest(
                f"--control: {brief(flag)} is not like edge, or depth=FILE,weight=2; give each of "
                f"{', '.join(HINTS)} at most once"
            )
        controls[hint] = ({"input": file} if file else {}) | control
    return controls


def as_flag_values(controls: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """The inverse of `from_flags`."""
    return [
        hint
        + (f"={control['input']}" if control.get("input") else "")
        + "".join(
            f",{key}={control[key]}" for key in ("weight", "preset") if control.get(key) is not None
        )
        for hint, control in controls.items()
    ]
