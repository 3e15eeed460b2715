"""Reads a row's `views`: our form or NVIDIA's, and the files that hold their captions."""

import re
from collections.abc import Mapping
from typing import Any

from ...spec.errors import InvalidRequest
from ...spec.jsontext import brief
from ...spec.multiview import with_our_view_keys
from ...spec.views import views_in
from .files import Files
from .sweep import fill
from .values import convert

_KEY_OF_A_VIEW = re.compile(r"""["'](camera|camera_key|control|control_path)["']\s*:""")


def looks_like_views(value: object) -> bool:
    """Whether a cell describes cameras. A column `views` may as well count a video's viewers."""
    return bool(_KEY_OF_A_VIEW.search(str(value)))


def read_views(views: Any, files: Files, verbatim: bool, first_chunk_only: bool = False) -> Any:
    """Return the views with our keys, and with each caption's text in place of its file."""
    views = with_our_view_keys(views)
    for index, view in views_in({"views": views}).items():
        if "prompt_path" in view:
            column = f"views.{index}.prompt_path"
            if view.get("prompt"):
                raise InvalidRequest(
                    f"views.{index}.prompt: a caption's file gives it too; keep one"
                )
            content = files.read_prompt(column, view.pop("prompt_path"))
            view["prompt"] = _caption_in(content, column, first_chunk_only)
        if view.get("prompt"):
            try:
                view["prompt"] = convert("prompt", view["prompt"], verbatim)
            except InvalidRequest as error:
                raise InvalidRequest(f"views.{index}.{error}") from None
    return views


def prompts_of(fields: Mapping[str, Any]) -> object:
    """Return all of a row's prompts as one value, in which placeholders can be looked for."""
    captions = [view.get("prompt") for view in views_in(fields).values()]
    return {"": [fields.get("prompt"), *captions]} if captions else fields.get("prompt")


def filled_prompts(fields: Mapping[str, Any], values: Mapping[str, str]) -> dict[str, Any]:
    """Return the row's `prompt` and any `views`, with their placeholders filled."""
    filled = {"prompt": fill(fields.get("prompt"), values)}
    for index, view in views_in(fields).items():
        if "prompt" in view:
            views = filled.setdefault("views", list(fields["views"]))
            views[index] = view | {"prompt": fill(view["prompt"], values)}
    return filled


def _caption_in(content: object, column: str, first_chunk_only: bool) -> object:
    """Return a file's caption. One of NVIDIA's lists a caption for each span of frames."""
    if not (isinstance(content, dict) and "caption_structured" in content):
        return content
    match content["caption_structured"]:
        case dict(by_name) if by_name and all(map(_is_span, by_name.values())):
            spans = sorted(by_name.values(), key=lambda span: span["start_frame"])
        case other:
            raise InvalidRequest(
                f"{column}: caption_structured is {brief(other)}, and not like "
                '{"chunk_0_297": {"start_frame": 0, "caption": "..."}}'
            )
    if len(spans) > 1 and not first_chunk_only:
        raise InvalidRequest(
            f"{column}: the file has {len(spans)} captions that follow each other, and a camera "
            "takes one; keep one, or set multiview.use_first_chunk_only"
        )
    if spans[0]["start_frame"] != 0:
        raise InvalidRequest(
            f"{column}: the caption starts at frame {spans[0]['start_frame']}, and a clip at its "
            "control's first; cut the control there, and count from 0"
        )
    return spans[0]["caption"]


def _is_span(span: object) -> bool:
    match span:
        case {"caption": _, "start_frame": int() | float()}:
            return True
    return False
