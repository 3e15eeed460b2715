"""Translates vLLM-Omni's action fields, and gives a job's actions the form of its answer."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import BaseModel

from ...spec.actions import DOMAINS, Actions, Domain
from ...spec.card import ModelCard
from ...spec.errors import InvalidRequest
from ...spec.jsontext import brief
from ...spec.sizes import TIERS
from .values import PIXEL_SIZE, as_json, as_list, as_number, as_tier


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


def translate_actions(fields: dict[str, Any], causal: ModelCard | None) -> str | None:
    """Change the fields of a call with an `action_mode` into ours.

    Returns the size in pixels that the call asks for, if any, which the clip may not have. `causal`
    is the pool's card if that is Sim-Bimanual's.
    """
    fields["action_mode"] = str(fields.get("action_mode") or "forward_dynamics").strip().lower()
    if "view_point" in fields:
        fields.setdefault("action_view_point", fields.pop("view_point"))
    if "domain_id" in fields:
        _translate_domain_ids(fields, causal.domains if causal else DOMAINS)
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
    if frames and not causal and not fields.keys() & {"action_chunk_size", "num_chunks"}:
        fields["action_chunk_size"] = frames - 1
    return _choose_size(fields, takes_pixels=causal is not None)


def _choose_size(fields: dict[str, Any], takes_pixels: bool) -> str | None:
    """Set `size` to a tier if the model needs one, and return any size in pixels that was given."""
    if "width" in fields and "height" in fields:
        fields.setdefault("size", f"{fields.pop('width')}x{fields.pop('height')}")
    pixels = PIXEL_SIZE.fullmatch(str(fields.get("size")))
    if pixels and not takes_pixels:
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


def _translate_domain_ids(fields: dict[str, Any], domains: Mapping[str, Domain]) -> None:
    """Name the domain, or that of each row if `domain_id` is a list."""
    given = fields.pop("domain_id")
    numbers = as_list(given) or [given]
    if len(numbers) == 1:
        fields["domain_name"] = _domain_name(numbers[0], fields.get("domain_name"), domains)
        return
    distinct = {str(number): number for number in numbers}
    names = {text: _domain_name(number, None, domains) for text, number in distinct.items()}
    fields["domain_names"] = [names[str(number)] for number in numbers]


def _domain_name(number: object, name: object, domains: Mapping[str, Domain]) -> str:
    names = [known for known, domain in domains.items() if domain.id == as_number(number)]
    if not names:
        raise InvalidRequest(f"domain_id: {brief(number)} is no published domain; give domain_name")
    if name is not None and str(name).strip().lower() not in names:
        raise InvalidRequest(f"domain_id: {number} is {names[0]}, not {brief(name)}; give only one")
    return names[0] if name is None else str(name)
