"""The names that a column may have for a request field: ours, and those of NVIDIA's samples."""

import re
import unicodedata
from functools import lru_cache

from ...spec.controls import HINTS, input_name
from ...spec.request import ACTION_FIELDS, JobRequest, fields_with
from ...spec.traits import Trait

# A row may have these columns besides a request's fields.
_ROW_COLUMNS = ("id", "name", "num_outputs", "model_mode", "prompt_path", "negative_prompt_file")
_NVIDIA_NAMES = {
    "num_steps": "num_inference_steps",
    "guidance": "guidance_scale",
    "shift": "flow_shift",
    "resolution": "size",
    "enable_sound": "generate_sound",
    "vision_path": "input",
    "per_view_negative_prompt": "negative_prompt",
}
_NOT_IN_EVERY_TABLE = (*ACTION_FIELDS, "views", *fields_with(Trait.SINGLE_JOB_ONLY))
FIELDS = {
    name: name
    for name in (*JobRequest.model_fields, *_ROW_COLUMNS)
    if name not in _NOT_IN_EVERY_TABLE
} | _NVIDIA_NAMES
"""The columns that are a field in any table, each with the field that it sets."""
FOR_ACTIONS = {name: name for name in ACTION_FIELDS} | {
    "action_path": "action",
    "view_point": "action_view_point",
    "image_size": "size",
}
"""The columns that are a field in a table with an action mode."""
FOR_VIEWS = {name: name for name in ("views", "multiview", "lidar")}
"""The columns that are a field if the table describes cameras. `lidar` is one to be refused."""
KINDS: dict[str, str] = {hint: hint for hint in HINTS} | {"vis": "blur"}
"""The columns that are a control if they hold files or objects. `vis` is NVIDIA's older name."""
CONTROLS = {input_name(name): hint for name, hint in KINDS.items()}
"""The columns that are a control in any table."""


@lru_cache(4096)
def letters(column: str) -> str:
    """Return a column's name without its case, spaces and dashes, which do not matter."""
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", column).lower())


_SPELLINGS = {letters(name): name for name in FIELDS | FOR_ACTIONS | FOR_VIEWS | KINDS | CONTROLS}
_SPELLINGS[letters("video_path")] = "video_path"


def spelling(column: str) -> str:
    """Return a column's name as the tables above spell it, or "" if they do not have it."""
    return _SPELLINGS.get(letters(column), "")
