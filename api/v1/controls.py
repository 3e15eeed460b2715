"""Translates vLLM-Omni's transfer fields."""

from typing import Any

from ...spec.controls import HINTS, NVIDIA_KEYS
from ...spec.errors import InvalidRequest
from ...spec.jsontext import brief
from ...spec.upload import NOT_UPLOADED
from .values import Fields, as_json, as_tier

CONTROL_FILE = "control_reference"
_OFF = (None, False, "false", "False")
PLACEHOLDER = f"video_{NOT_UPLOADED}"


def translate_controls(fields: Fields, has_file: bool) -> dict[str, str | None]:
    """Change the fields into ours, with a placeholder for each control that is yet to be uploaded.

    Returns the path, URL or id of each of those by its kind, or None for the form's own file.
    """
    hints = _named_control(fields)
    for name in HINTS:
        value = fields.pop(name, None)
        if value not in _OFF:
            if name in hints:
                raise InvalidRequest(f"{name}: give either this or control_hint, not both")
            hints[name] = value
    file_hint = str(fields.pop("control_type", "")).strip().lower()
    if (has_file and file_hint not in HINTS) or (file_hint and not has_file):
        raise InvalidRequest(
            f"control_type: a {CONTROL_FILE} needs one of {', '.join(HINTS)}, and it needs the file"
        )
    if "controls" in fields:
        if hints or file_hint:
            other = file_hint or min(hints)
            raise InvalidRequest(f"controls: give either this or {other}, not both")
        fields["controls"] = _parsed("controls", fields["controls"])
    elif hints or file_hint:
        if file_hint:
            hints = {file_hint: True} | hints
        fields["controls"] = {hint: _control(hint, value) for hint, value in hints.items()}
    controls = fields.get("controls")
    if not isinstance(controls, dict):
        return {}
    translate_options(fields)
    sources: dict[str, str | None] = {}
    for hint, control in controls.items():
        given = control.get("input") if isinstance(control, dict) else None
        if given and hint == file_hint:
            raise InvalidRequest(f"{hint}: give its control_path or a {CONTROL_FILE}, not both")
        if isinstance(given, str) or hint == file_hint:
            sources[hint] = given
            control["input"] = PLACEHOLDER
    return sources


def _named_control(fields: Fields) -> Fields:
    """Take Sim-Transfer's other way to give its control: a `control_hint` and a video."""
    if "control_hint" not in fields:
        return {}
    hint = str(fields.pop("control_hint")).strip().lower()
    if hint not in HINTS:
        raise InvalidRequest(f"control_hint: {brief(hint)} is not one of {', '.join(HINTS)}")
    return {hint: fields.pop("control_video", None) or fields.pop("control_path", None) or True}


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
    """Parse an object that a form has sent as text, and leave any other value as it is."""
    if isinstance(value, str) and value.startswith("{"):
        return as_json(name, value)
    return value


def translate_options(fields: Fields) -> None:
    """Translate the fields that go with controls or views."""
    if fields.pop("share_vision_temporal_positions", True) in _OFF:
        raise InvalidRequest(
            "share_vision_temporal_positions: reelq always gives a control the clip's own times"
        )
    if "resolution" in fields:
        tier = as_tier(fields.pop("resolution"))
        if not fields.keys() & {"size", "width"}:
            fields["size"] = tier
    if "max_frames" in fields:
        max_frames = fields.pop("max_frames")
        limits = [str(max_frames), str(fields.get("num_frames", ""))]
        numbers = [int(limit) for limit in limits if limit.isdecimal() and len(limit) < 10]
        # If neither is a number, the request's own validation refuses the value.
        fields["num_frames"] = min(numbers, default=max_frames)
