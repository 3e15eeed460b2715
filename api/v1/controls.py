"""Translates vLLM-Omni's transfer fields."""

from typing import Any

from ...spec.controls import HINTS, NVIDIA_KEYS
from ...spec.errors import InvalidRequest
from ...spec.jsontext import brief, load_json
from ...spec.upload import NOT_UPLOADED

CONTROL_FILE = "control_reference"
_OFF = (None, False, "false", "False")
_TO_COME = f"video_{NOT_UPLOADED}"


def translate_controls(fields: dict[str, Any], has_file: bool) -> dict[str, str | None]:
    """Change the fields into ours, with a stand-in for each control that has yet to be uploaded.

    Returns the path, URL or id of each of those by its kind, or None for the form's own file.
    """
    asked: dict[str, Any] = {
        hint: value for hint in HINTS if (value := fields.pop(hint, None)) not in _OFF
    }
    kind = str(fields.pop("control_type", "")).strip().lower()
    if kind not in (HINTS if has_file else ("",)):
        raise InvalidRequest(
            f"control_type: a {CONTROL_FILE} needs one of {', '.join(HINTS)}, and it needs the file"
        )
    if "controls" in fields:
        if asked or kind:
            raise InvalidRequest(f"controls: give either this or {kind or min(asked)}, not both")
        fields["controls"] = _parsed("controls", fields["controls"])
    elif asked or kind:
        asked = ({kind: True} if kind else {}) | asked
        fields["controls"] = {hint: _control(hint, value) for hint, value in asked.items()}
    if not isinstance(controls := fields.get("controls"), dict):
        return {}
    _translate_options(fields)
    sources: dict[str, str | None] = {}
    for hint, control in controls.items():
        given = control.get("input") if isinstance(control, dict) else None
        if given and hint == kind:
            raise InvalidRequest(f"{hint}: give its control_path or a {CONTROL_FILE}, not both")
        if isinstance(given, str) or hint == kind:
            sources[hint], control["input"] = given, _TO_COME
    return sources


def _control(hint: str, value: object) -> dict[str, Any]:
    value = _parsed(hint, value)
    if value is True or value in ("true", "True"):
        return {}
    if isinstance(value, str):
        return {"input": value}
    if not isinstance(value, dict) or value.keys() - NVIDIA_KEYS.keys():
        raise InvalidRequest(
            f"{hint}: {brief(value)} is not true, a path, or an object of {', '.join(NVIDIA_KEYS)}"
        )
    return {NVIDIA_KEYS[key]: setting for key, setting in value.items() if setting is not None}


def _parsed(name: str, value: object) -> object:
    """A form sends an object as text."""
    try:
        return load_json(value) if isinstance(value, str) and value.startswith("{") else value
    except InvalidRequest as error:
        raise InvalidRequest(f"{name}: {error}") from None


def _translate_options(fields: dict[str, Any]) -> None:
    if fields.pop("share_vision_temporal_positions", True) in _OFF:
        raise InvalidRequest(
            "share_vision_temporal_positions: reelq always gives a control the clip's own times"
        )
    if "resolution" in fields:
        tier = f"{str(fields.pop('resolution')).removesuffix('p')}p"
        if not fields.keys() & {"size", "width"}:
            fields["size"] = tier
    if "max_frames" in fields:
        limits = fields.pop("max_frames"), fields.get("num_frames", "")
        numbers = [
            int(str(limit)) for limit in limits if str(limit).isdecimal() and len(str(limit)) < 10
        ]
        fields["num_frames"] = min(numbers, default=limits[0])
