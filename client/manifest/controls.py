"""Reads controls as manifests and flags write them: in our form, NVIDIA's, or a short one."""

import re
from collections.abc import Mapping
from typing import Any

from ...spec.controls import HINTS, NVIDIA_KEYS
from ...spec.errors import InvalidRequest
from ...spec.jsontext import brief, load_json
from .names import CONTROLS

_OPTION = re.compile(r"(.*),(weight|preset)=([^,]*)", re.DOTALL)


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
