"""Translates the `multiview` object of NVIDIA's framework, vLLM-Omni and SGLang into our fields."""

from collections.abc import Mapping
from typing import Any

from .errors import InvalidRequest
from .jsontext import brief
from .views import NO_LIDAR, NVIDIA_VIEW_KEYS, is_lidar, views_in

_REQUEST_FIELDS = ("resolution", "aspect_ratio", "num_frames", "condition_frame_indexes_vision")
"""These may stand inside `multiview` as well as beside it."""
_SWITCHES = (
    "condition_video_as_image",
    "load_caption_from_data",
    "use_first_chunk_only",
    "first_caption_paragraph_only",
)


def fields_of_multiview(multiview: object) -> dict[str, Any]:
    """Return the fields that the object stands for. `resolution` keeps its name and its form."""
    if not (isinstance(multiview, dict) and multiview.get("views")):
        raise InvalidRequest(
            f'multiview: {brief(multiview)} is not like {{"views": [{{"camera_key": "...", '
            '"control_path": "..."}]}'
        )
    given = {name: value for name, value in multiview.items() if value is not None}
    known = ("views", *_REQUEST_FIELDS, *_SWITCHES)
    for name, value in given.items():
        if name not in known:
            reason = NO_LIDAR if is_lidar(name) else f"unknown field; it has {', '.join(known)}"
            raise InvalidRequest(f"multiview.{name[:60]}: {reason}")
        if name in _SWITCHES and not isinstance(value, bool):
            raise InvalidRequest(f"multiview.{name}: {brief(value)} is neither true nor false")
    if given.get("first_caption_paragraph_only"):
        raise InvalidRequest(
            "multiview.first_caption_paragraph_only: reelq takes each caption whole; shorten the "
            "captions, or set this to false"
        )
    fields = {name: given[name] for name in ("views", *_REQUEST_FIELDS) if name in given}
    if given.get("condition_video_as_image"):
        fields.setdefault("condition_frame_indexes_vision", [0])
    return fields


def with_our_view_keys(views: Any) -> Any:
    """Rename NVIDIA's keys in each view. What is no list of objects is left for the request."""
    if not isinstance(views, list):
        return views
    return [
        _renamed(index, view) if isinstance(view, dict) else view
        for index, view in enumerate(views)
    ]


def without_idle_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out the fields that NVIDIA's requests with views spell out, and that ask for nothing.

    Those are the hint `wsm` without a file, a chunk that holds the whole clip, and the frames to
    take from inputs that the views lack.
    """
    kept = dict(fields)
    if kept.get("controls") == {"wsm": {}}:
        del kept["controls"]
    chunk, frames = kept.get("num_video_frames_per_chunk"), kept.get("num_frames")
    if chunk is None or str(chunk) == str(frames):
        kept.pop("num_video_frames_per_chunk", None)
        kept.pop("num_conditional_frames", None)
    if not has_view_inputs(kept) or kept.get("condition_frame_indexes_vision") == []:
        kept.pop("condition_frame_indexes_vision", None)
    return kept


def has_view_inputs(fields: Mapping[str, Any]) -> bool:
    return any(view.get("input") for view in views_in(fields).values())


def _renamed(index: int, view: dict[str, Any]) -> dict[str, Any]:
    renamed = {}
    for key, value in view.items():
        name = NVIDIA_VIEW_KEYS.get(key, key)
        if name in renamed and value is not None:
            raise InvalidRequest(f"views.{index}.{name}: {key} gives it again; keep one")
        if value is not None:
            renamed[name] = value
    return renamed
