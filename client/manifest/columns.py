"""Maps a column's name, ours or NVIDIA's, to a request field. Any other column is metadata."""

import difflib
import re
import unicodedata
from functools import lru_cache

from ...spec.jsontext import brief
from ...spec.request import JobRequest, nearest_field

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
    r"|(inverse_)?(duration|resolution)_template|(image|video)_save_quality"
)
_NAMES = {name: name for name in (*JobRequest.model_fields, *_ROW_COLUMNS)} | _NVIDIA
_BY_LETTERS = {name.replace("_", ""): field for name, field in _NAMES.items()}
_ALIKE = 0.75


@lru_cache(4096)
def field_of(column: str) -> str | None:
    """The field that a column sets, ignoring case, spaces and dashes. None if it is metadata."""
    return _BY_LETTERS.get(re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", column).lower()))


@lru_cache(4096)
def doubt_about(column: str) -> str | None:
    """A warning for a metadata column that its writer may expect to have an effect."""
    if _NVIDIA_NOT_APPLIED.fullmatch(column):
        return f"column {brief(column)} is a setting that reelq lacks; it is only kept as metadata"
    close = difflib.get_close_matches(column[:60].lower(), _NAMES, n=1, cutoff=_ALIKE)
    if meant := close[0] if close else nearest_field(column, _ALIKE):
        return f"column {brief(column)} is only kept as metadata; did you mean {meant}?"
    return None
