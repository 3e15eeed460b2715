"""Parses `--layouts`. An entry is replicas x GPUs (`2x4`) or replicas x degrees (`2xtp4`)."""

import re

from ...spec.errors import InvalidRequest
from ...spec.jsontext import brief
from ...spec.layout import Layout

_COUNT = "[1-9][0-9]{0,2}"
_EIGHT_GPUS = Layout(cfg=2, ulysses=4, hsdp=8)


def parse_layouts(text: str) -> list[tuple[int, Layout]]:
    """The replica count and layout of each entry in a text like `1x8,4x2,2xcfg2-ulysses2`."""
    found = []
    for entry in text.split(","):
        match = re.fullmatch(rf"({_COUNT})x(.+)", entry.strip().lower())
        if not match or not (layout := layout_named(match[2])):
            raise InvalidRequest(
                f"--layouts: {brief(entry)} is neither replicas x GPUs, such as 2x4, nor replicas "
                "x degrees, such as 2xtp4 or 1xcfg2-ulysses4-hsdp8"
            )
        found.append((int(match[1]), layout))
    return found


def layout_named(name: str) -> Layout | None:
    """The layout with this label. A bare GPU count means the published serving study's layout."""
    if re.fullmatch(_COUNT, name):
        return _EIGHT_GPUS if name == "8" else Layout(tensor=int(name))
    parts = name.split("-")
    degrees = {}
    for part in parts:
        if match := re.fullmatch(rf"(tp|cfg|ulysses|hsdp)({_COUNT})", part):
            if match[1] in degrees:
                return None
            degrees[match[1]] = int(match[2])
        elif part not in ("single", "offload"):
            return None
    return Layout.from_flags(
        tensor=degrees.get("tp", 1),
        cfg=degrees.get("cfg", 1),
        ulysses=degrees.get("ulysses", 1),
        hsdp_shard_size=degrees.get("hsdp"),
        offload="offload" in parts,
    )
