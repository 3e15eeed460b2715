"""Translates vLLM-Omni's action fields, and gives a job's actions the form of its answer."""

from typing import Any, Literal, Self

from pydantic import BaseModel

from ...spec.actions import DOMAINS, Actions
from ...spec.errors import InvalidRequest
from ...spec.jsontext import brief
from ...spec.sizes import TIERS
from .values import PIXEL_SIZE, as_json, as_number, as_tier


class VideoAction(BaseModel):
    data: list[list[float]]
    shape: tuple[int, int]
    dtype: Literal["float32"] = "float32"
    raw_action_dim: int
    action_mode: str
    domain_id: int

    @classmethod
    def of(cls, actions: Actions, recipe: dict[str, Any]) -> Self:
        """Describe a job's actions. `recipe` is the `actions` of its resolved request."""
        return cls(
            data=actions.data,
            shape=actions.shape,
            raw_action_dim=actions.shape[1],
            action_mode=recipe["mode"],
            domain_id=recipe["domain_id"],
        )


def translate_actions(fields: dict[str, Any]) -> str | None:
    """Change the fields of a call with an `action_mode` into ours.

    Returns the size in pixels that the call asks for, if any, which can only pick a tier.
    """
    fields["action_mode"] = str(fields["action_mode"]).strip().lower()
    if "view_point" in fields:
        fields.setdefault("action_view_point", fields.pop("view_point"))
    if "domain_id" in fields:
        fields["domain_name"] = _domain_name(fields.pop("domain_id"), fields.get("domain_name"))
    if "action_fps" in fields:
        rate = fields.pop("action_fps")
        if as_number(fields.setdefault("fps", rate)) != as_number(rate):
            raise InvalidRequest("action_fps: reelq takes one action for each frame; set it to fps")
    for name in fields.keys() & {"action", "action_stats", "state"}:
        if isinstance(fields[name], str) and fields[name] != "none":
            fields[name] = as_json(name, fields[name])
    match fields.get("action"):
        case [[[*_], *_] as only]:  # The rows have a batch axis of length one around them.
            fields["action"] = only
    # In vLLM-Omni a call is one chunk, whose length either of these two fields gives.
    frames = as_number(fields.get("num_frames"))
    if frames and not fields.keys() & {"action_chunk_size", "num_chunks"}:
        fields["action_chunk_size"] = frames - 1
    return _choose_tier(fields)


def _choose_tier(fields: dict[str, Any]) -> str | None:
    """Set `size` to a tier, and return the size in pixels that it replaces, if any."""
    if "width" in fields and "height" in fields:
        fields.setdefault("size", f"{fields.pop('width')}x{fields.pop('height')}")
    pixels = PIXEL_SIZE.fullmatch(str(fields.get("size")))
    if pixels:
        fields["size"] = _smallest_tier(int(pixels[1]) * int(pixels[2]))
    for name in ("image_size", "resolution"):
        if name in fields:
            fields["size"] = as_tier(fields.pop(name))
    return pixels[0] if pixels else None


def _smallest_tier(area: int) -> str:
    """Return the first tier that has a frame of this many pixels, or else 720p."""
    for tier, sizes in TIERS.items():
        if any(area <= width * height for width, height in sizes.values()):
            return tier
    return "720p"


def _domain_name(number: object, name: object) -> str:
    names = [known for known, domain in DOMAINS.items() if domain.id == as_number(number)]
    if not names:
        raise InvalidRequest(f"domain_id: {brief(number)} is no published domain; give domain_name")
    if name is not None and str(name).strip().lower() not in names:
        raise InvalidRequest(f"domain_id: {number} is {names[0]}, not {brief(name)}; give only one")
    return names[0] if name is None else str(name)
