"""The cameras of NVIDIA's driving rig, and the sentences that describe them in a prompt."""

from collections.abc import Sequence
from typing import NamedTuple


class _Camera(NamedTuple):
    kind: str
    facing: str
    degrees: int


_CAMERAS = {
    "camera_front_wide_120fov": _Camera("front wide-angle", "forward", 120),
    "camera_cross_right_120fov": _Camera("right-side wide-angle", "right", 120),
    "camera_rear_right_70fov": _Camera("rear-right", "rear-right", 70),
    "camera_rear_tele_30fov": _Camera("rear telephoto", "backward", 30),
    "camera_rear_left_70fov": _Camera("rear-left", "rear-left", 70),
    "camera_cross_left_120fov": _Camera("left-side wide-angle", "left", 120),
    "camera_front_tele_30fov": _Camera("front telephoto", "forward", 30),
    "camera_front_fisheye_200fov": _Camera("front fisheye", "forward", 200),
    "camera_left_fisheye_200fov": _Camera("left-side fisheye", "left", 200),
    "camera_right_fisheye_200fov": _Camera("right-side fisheye", "right", 200),
    "camera_rear_fisheye_200fov": _Camera("rear fisheye", "backward", 200),
}
CAMERAS = tuple(_CAMERAS)
"""The cameras' names, in the order of their rows in the published rig embedding."""

SYSTEM_PROMPT = (
    "You are a helpful assistant that generates temporally synchronized, geometrically consistent "
    "autonomous-driving videos from per-camera scene descriptions and World Scenario Map (WSM) "
    "control videos depicting the controlled objects and road layout. Treat all camera views as "
    "simultaneous observations of the same driving scene, preserving each camera's viewpoint, "
    "shared ego motion, road layout, object identity and motion, weather, lighting, and "
    "cross-view consistency.\n\n"
    "Follow WSM controls for vehicles (including trucks), cyclists, pedestrians, traffic lights, "
    "traffic signs, road markings, lane boundaries, and road boundaries. Do not add objects or "
    "road features in these categories that are absent from WSM. Use captions for appearance and "
    "unconstrained background details; WSM takes precedence in any conflict."
)
FOLLOW_CONTROLS = (
    "Follow the wsm control videos precisely for every camera view: shape, contour, position, and "
    "motion must align with the wsm signal at every frame."
)


def introduction(name: str, rig: Sequence[str]) -> str:
    """Return what goes before a camera's caption: a list of the job's cameras, and which it is."""
    listed = "; ".join(
        f"{kind} camera ({facing}-facing, {degrees}\N{DEGREE SIGN} FOV)"
        for kind, facing, degrees in map(_CAMERAS.__getitem__, rig)
    )
    own, noun = _CAMERAS[name], "camera" if len(rig) == 1 else "cameras"
    return (
        f"This multiview driving sequence contains time-aligned recordings from {len(rig)} "
        f"vehicle-mounted {noun}: {listed}.\n\n"
        f"The description below is for the {own.kind} camera mounted on the vehicle. This camera "
        f"is facing {own.facing} and has a {own.degrees}\N{DEGREE SIGN} field of view:\n\n"
    )
