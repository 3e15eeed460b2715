"""Maps a column's name, ours or NVIDIA's, to a request field. Any other column is metadata."""

import re
import unicodedata
from functools import lru_cache

from ...spec.controls import HINTS
from ...spec.jsontext import brief
from ...spec.request import ACTION_FIELDS, TRANSFER_FIELDS, JobRequest, nearest_field

# From the sample files of NVIDIA's cosmos-framework.
_NVIDIA = {
    "num_steps": "num_inference_steps",
    "guidance": "guidance_scale",
    "shift": "flow_shift",
    "resolution": "size",
    "enable_sound": "generate_sound",
    "vision_path": "input",
}
_ROW_COLUMNS = ("id", "name", "num_outputs", "model_mode", "prompt_path", "negative_prompt_file")
_NVIDIA_NOT_APPLIED = re.compile(
    r"autoregressive|normalize_cfg|sigma_max|negative_prompt_keep_metadata"
    r"|max_frames|show_(input|control_condition)|share_vision_temporal_positions"
    r"|(inverse_)?(duration|resolution)_template|(image|video)_save_quality"
)
# These are fields only in a row that has an action mode. In any other row they are metadata.
_FOR_ACTIONS = {name: name for name in ("action_mode", *ACTION_FIELDS)} | {
    "action_path": "action",
    "view_point": "action_view_point",
    "image_size": "size",
}
_NAMES = {
    name: name
    for name in (*JobRequest.model_fields, *_ROW_COLUMNS)
    if name not in (*_FOR_ACTIONS, "expires_after")  # No row can expire, so that is metadata.
} | _NVIDIA
_BY_LETTERS = {name.replace("_", ""): field for name, field in _NAMES.items()}
_ACTIONS_BY_LETTERS = {name.replace("_", ""): field for name, field in _FOR_ACTIONS.items()}


@lru_cache(4096)
def field_of(column: str) -> str | None:
    """The field that a column sets, ignoring case, spaces and dashes. None if it is metadata."""
    return _BY_LETTERS.get(letters(column))


@lru_cache(4096)
def action_field_of(column: str) -> str | None:
    """The field that a column sets in a row with an action mode, if it is one of those."""
    return _ACTIONS_BY_LETTERS.get(letters(column))


@lru_cache(4096)
def doubt_about(column: str, with_actions: bool) -> str | None:
    """A warning for a metadata column that its writer may expect to have an effect."""
    if _NVIDIA_NOT_APPLIED.fullmatch(column):
        return f"column {brief(column)} is a setting that reelq lacks; it is only kept as metadata"
    if letters(column) in HINTS:  # Datasets often have labels with these names.
        return None
    if field_of(column) in TRANSFER_FIELDS:
        return f"column {brief(column)} is only kept as metadata, in rows without a control"
    if field_of(column):  # Its value does not have the field's form, which has its own warning.
        return None
    if action_field_of(column):
        if with_actions or letters(column) in ("action", "imagesize", "viewpoint"):
            return None  # Datasets often have labels with these names.
        return (
            f"column {brief(column)} is only kept as metadata, in rows whose action_mode is not "
            "forward_dynamics, inverse_dynamics or policy"
        )
    names = _NAMES | _FOR_ACTIONS if with_actions else _NAMES
    if (meant := nearest_field(column, names)) in names:
        return f"column {brief(column)} is only kept as metadata; did you mean {meant}?"
    return None


@lru_cache(4096)
def letters(column: str) -> str:
    """A column's name without its case, spaces and dashes, which do not matter."""
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", column).lower())
