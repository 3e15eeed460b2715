"""The cameras of a job that makes several at once, as a request names them."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from .base import Body
from .jsontext import as_text

MAX_VIEWS = 11
# A camera's name becomes part of the names of artifacts, files and columns.
CAMERA_PATTERN = r"^[a-z][a-z0-9_]{0,62}$"
NO_LIDAR = "reelq makes camera clips only, and no LiDAR; leave it out"

ViewFile = Literal["control", "input"]
VIEW_FILES: tuple[ViewFile, ...] = ("control", "input")
NVIDIA_VIEW_KEYS = {
    "camera_key": "camera",
    "control_path": "control",
    "vision_path": "input",
    "caption_path": "prompt_path",
}
"""Our name for each key of a view in NVIDIA's requests. Only a manifest reads `prompt_path`."""


class CameraView(Body):
    camera: Annotated[str, Field(pattern=CAMERA_PATTERN)]
    """One of the model's cameras, such as `camera_front_wide_120fov`."""
    prompt: str | dict[str, Any] | None = None
    """What this camera sees. The default is the request's `prompt`."""
    control: str
    """The camera's world scenario map: a video's id from `POST /uploads`."""
    input: str | None = None
    """The id of an image or a video that starts this camera's clip."""


def view_input_name(index: int, file: ViewFile) -> str:
    """Return the name of a view's file among a job's inputs, such as `views.0.control`."""
    return f"views.{index}.{file}"


def views_in(request: Mapping[str, Any]) -> dict[int, dict[str, Any]]:
    """Return those of a request's views that are objects, by index.

    The request need not be valid. Views past the limit are left out, since it will be refused.
    """
    views = request.get("views")
    if not isinstance(views, list | tuple):
        return {}
    return {index: view for index, view in enumerate(views[:MAX_VIEWS]) if isinstance(view, dict)}


def is_blank(prompt: str | dict[str, Any] | None) -> bool:
    return not (prompt.strip() if isinstance(prompt, str) else prompt)


def captions_of(request: Mapping[str, Any]) -> dict[str, str | dict[str, Any]]:
    """Return each view's prompt, or else the request's, by camera and in the order of `views`."""
    return {
        view["camera"]: request.get("prompt", "")
        if is_blank(view.get("prompt"))
        else view["prompt"]
        for view in request.get("views") or ()
    }


def prompt_of(request: Mapping[str, Any]) -> str | dict[str, Any]:
    """Return the prompt that stands for a job. Cameras whose captions differ get a line each."""
    captions = captions_of(request)
    first = next(iter(captions.values()), request.get("prompt", ""))
    if all(caption == first for caption in captions.values()):
        return first
    return "\n".join(f"{camera}: {as_text(text)}" for camera, text in captions.items())


def is_lidar(name: object) -> bool:
    """Whether the name of a field, a camera or a column speaks of LiDAR."""
    return isinstance(name, str) and "lidar" in name.lower()
