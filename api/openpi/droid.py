"""What NVIDIA's DROID policies expect of an observation, and how their actions are returned."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ...spec.actions import Actions
from ...spec.errors import InvalidRequest
from ...spec.upload import OBSERVATION

REQUEST = {"action_mode": "policy", "priority": "interactive"}
"""The fields that every call's request has. The others are the policy's own defaults."""
METADATA = {
    "image_resolution": [OBSERVATION.height, OBSERVATION.width],
    "n_external_cameras": 2,
    "needs_wrist_camera": True,
    "needs_stereo_camera": False,
    "needs_session_id": True,
    "action_space": "joint_position",
}
"""What a client is told when it connects, as vLLM-Omni tells it."""

_IMAGE = "observation/image"
CAMERAS = [
    f"observation/{name}_left" for name in ("wrist_image", "exterior_image_1", "exterior_image_2")
]
_JOINTS = 7


@dataclass(frozen=True)
class Observation:
    prompt: str
    picture: NDArray[np.uint8]
    state: NDArray[np.float32]
    """The joints and the gripper. The model takes 1 minus the robot's gripper value."""

    @classmethod
    def of(cls, message: dict[str, Any]) -> Self:
        """Read an observation from a client's message."""
        prompt = message.get("prompt")
        if not isinstance(prompt, str):
            raise InvalidRequest("prompt: the observation needs the task, as text")
        joints = _latest(message, "observation/joint_position", _JOINTS)
        gripper = _latest(message, "observation/gripper_position", 1)
        picture = _resized(_picture(message), OBSERVATION.width, OBSERVATION.height)
        return cls(prompt, picture, np.concatenate([joints, 1 - gripper]))


def for_robot(actions: Actions) -> NDArray[np.float32]:
    """Return the actions as the robot takes them, with the gripper inverted again."""
    rows = np.array(actions.data, np.float32)
    rows[:, _JOINTS] = 1 - rows[:, _JOINTS]
    return rows


def _latest(message: dict[str, Any], name: str, width: int) -> NDArray[np.float32]:
    """Return the newest of what may be a history of readings."""
    values = _numbers(message, name)
    has_rows = values.ndim <= 2 and values.shape[-1:] == (width,)
    has_scalars = width == 1 and values.ndim <= 1
    if not values.size or not (has_rows or has_scalars):
        raise InvalidRequest(
            f"{name}: has shape {values.shape}, and a reading has {width} value(s)"
        )
    latest: NDArray[np.float64] = values.reshape(-1, width)[-1].astype(float)
    if not (abs(latest) < 1e6).all():
        raise InvalidRequest(f"{name}: {latest.tolist()} is not a finite position")
    return latest.astype(np.float32)


def _picture(message: dict[str, Any]) -> NDArray[np.uint8]:
    """Return the wrist camera's image above the two others at half its size.

    A client may also send that picture already tiled.
    """
    if _IMAGE in message:
        return _image(message, _IMAGE)
    if missing := [name for name in CAMERAS if name not in message]:
        raise InvalidRequest(f"The observation needs {_IMAGE}, or else {' and '.join(missing)}")
    wrist, *others = (_image(message, name) for name in CAMERAS)
    height, width = len(wrist) // 2, wrist.shape[1] // 2
    below = np.concatenate([_resized(image, width, height) for image in others], axis=1)
    return np.concatenate([wrist[:, : 2 * width], below])


def _image(message: dict[str, Any], name: str) -> NDArray[np.uint8]:
    pixels = _numbers(message, name)
    if pixels.ndim != 3 or pixels.shape[2] != 3 or min(pixels.shape[:2]) < 2:
        raise InvalidRequest(f"{name}: has shape {pixels.shape}, not [height, width, 3]")
    # Floats that reach at most 1 were surely scaled, and would give a black picture.
    if pixels.dtype.kind == "f" and (not np.isfinite(pixels).all() or 0 < pixels.max() <= 1):
        raise InvalidRequest(f"{name}: its values must be from 0 to 255; send it as uint8")
    if pixels.dtype == np.uint8:
        return pixels
    return pixels.astype(float).clip(0, 255).astype(np.uint8)


def _numbers(message: dict[str, Any], name: str) -> NDArray[Any]:
    if name not in message:
        raise InvalidRequest(f"{name}: the observation needs this")
    try:
        values = np.asarray(message[name])
    except ValueError:
        raise InvalidRequest(f"{name}: its rows differ in length") from None
    if values.dtype.kind not in "biuf":
        raise InvalidRequest(f"{name}: is not an array of numbers")
    return values


def _resized(pixels: NDArray[np.uint8], width: int, height: int) -> NDArray[np.uint8]:
    """Resize bilinearly without antialiasing, as NVIDIA's server does.

    Pillow's `resize` would antialias.
    """
    if pixels.shape[:2] == (height, width):
        return pixels
    image, bilinear = Image.fromarray(pixels), Image.Resampling.BILINEAR
    whole = 0, 0, *image.size
    return np.asarray(image.transform((width, height), Image.Transform.EXTENT, whole, bilinear))
