"""The control videos that steer a transfer, as a request names them."""

from typing import Annotated, Literal, get_args

from pydantic import Field

from .base import Body

Hint = Literal["edge", "blur", "depth", "seg", "wsm"]
HINTS: tuple[Hint, ...] = get_args(Hint)
"""The model takes its controls in this order."""
DERIVABLE = ("edge", "blur")
Preset = Literal["none", "very_low", "low", "medium", "high", "very_high"]
Format = Literal["levels", "metric", "carla", "colors", "ids"]
FORMATS: dict[Hint, tuple[Format, ...]] = {
    "depth": ("levels", "metric", "carla"),
    "seg": ("colors", "ids"),
}
NVIDIA_KEYS = {
    "control_path": "input",
    "control_weight": "weight",
    "preset_edge_threshold": "preset",
    "preset_blur_strength": "preset",
    "format": "format",
    "range": "range",
}
"""Our name for each key of a control in NVIDIA's framework and in vLLM-Omni, and two of
our own that may stand beside them."""


Distance = Annotated[float, Field(gt=0, le=1e12)]


def _is_none(value: object) -> bool:
    """Stored digests of requests were made before these fields existed, so they go unwritten."""
    return value is None


class Control(Body):
    input: str | None = None
    """The control video's id from `POST /uploads`. An edge or a blur may leave it out, and is
    then derived from the request's `input`."""
    weight: float = Field(default=1, ge=0, le=1e6)
    """Its share among several controls. Only the ratios matter."""
    preset: Preset | None = None
    """The edge threshold or the blur strength of a derived control. The default is `medium`."""
    format: Annotated[Format | None, Field(exclude_if=_is_none)] = None
    """What the file's values are. For depth: `levels`, a grey picture with the nearest white;
    `metric`, distances in any unit; or `carla`. For a segmentation: `colors` or `ids`."""
    range: Annotated[tuple[Distance, Distance] | None, Field(exclude_if=_is_none)] = None
    """The distances that become white and black. The default is the clip's nearest and farthest."""


def input_name(hint: str) -> str:
    """Return a control's name among a job's inputs, and among its artifacts if it is derived."""
    return f"control_{hint}"
