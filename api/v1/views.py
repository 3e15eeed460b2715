"""Translates vLLM-Omni's fields for several cameras."""

from typing import Any

from ...spec.errors import InvalidRequest
from ...spec.jsontext import brief
from ...spec.multiview import fields_of_multiview, with_our_view_keys
from ...spec.upload import inputs_of, with_inputs
from ...spec.views import NO_LIDAR, ViewFile, is_lidar, view_input_name, views_in
from .controls import PLACEHOLDER
from .values import Fields, as_json, as_object

VIEW_UPLOADS = "input_references"
"""The form's field that is repeated for each file of the views."""
_INDEX_KEYS: dict[ViewFile, str] = {
    "control": "control_reference_index",
    "input": "vision_reference_index",
}


def translate_views(fields: Fields, file_count: int) -> dict[str, str | int]:
    """Change the fields into ours, with a placeholder for each of the views' files.

    Returns each file by its input's name: its path, URL or id, or its index in `VIEW_UPLOADS`.
    """
    for name in filter(is_lidar, fields):
        raise InvalidRequest(f"{name[:60]}: {NO_LIDAR}")
    if "multiview" in fields:
        _unpack_multiview(fields)
    if isinstance(fields.get("views"), str):
        fields["views"] = as_json("views", fields["views"])
    sources: dict[str, str | int] = {}
    if "views" in fields:
        fields["views"] = with_our_view_keys(fields["views"])
        sources |= inputs_of({"views": fields["views"]})
    for index, view in views_in(fields).items():
        if "prompt_path" in view:
            raise InvalidRequest(
                f"views.{index}.caption_path: the server reads no caption from a file; send the "
                "text as prompt, or give the request to `reelq submit`"
            )
        sources |= _take_indexes(index, view, file_count)
    if unused := set(range(file_count)) - set(sources.values()):
        raise InvalidRequest(
            f"{VIEW_UPLOADS}: no view of multiview names file {min(unused)}, counted from 0; give "
            f"its index as {' or '.join(_INDEX_KEYS.values())}"
        )
    fields.update(with_inputs(fields, dict.fromkeys(sources, PLACEHOLDER)))
    return sources


def _unpack_multiview(fields: Fields) -> None:
    inner = fields_of_multiview(as_object("multiview", fields.pop("multiview")))
    for name, value in inner.items():
        if str(fields.setdefault(name, value)) != str(value):
            raise InvalidRequest(f"{name}: multiview gives it another value; keep one")
    if fields.get("aspect_ratio") == "auto":
        del fields["aspect_ratio"]


def _take_indexes(index: int, view: dict[str, Any], file_count: int) -> dict[str, int]:
    """Remove a view's indexes into the form's files, and return them by the name of each input."""
    indexes = {}
    for file, key in _INDEX_KEYS.items():
        if key not in view:
            continue
        position = view.pop(key)
        if file in view:
            raise InvalidRequest(f"views.{index}.{key}: give this or a path, not both")
        if type(position) is not int or not 0 <= position < file_count:
            raise InvalidRequest(
                f"views.{index}.{key}: {brief(position)} is none of the form's {file_count} "
                f"{VIEW_UPLOADS}, counted from 0"
            )
        indexes[view_input_name(index, file)] = position
    return indexes
