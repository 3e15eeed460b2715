"""The names that a column may have for a request field: ours, and those of NVIDIA's samples."""

import re
import unicodedata
from functools import lru_cache

from ...spec.controls import HINTS, input_name
from ...spec.request import ACTION_FIELDS, JobRequest

_OF_A_ROW = ("id", "name", "num_outputs", "model_mode", "prompt_path", "negative_prompt_file")
_NVIDIA = {
    "num_steps": "num_inference_steps",
    "guidance": "guidance_scale",
    "shift": "flow_shift",
    "resolution": "size",
    "enable_sound": "generate_sound",
    "vision_path": "input",
}
# No row can expire, so a column of that name is metadata.
FIELDS = {
    name: name
    for name in (*JobRequest.model_fields, *_OF_A_ROW)
    if name not in (*ACTION_FIELDS, "expires_after")
} | _NVIDIA
"""The columns that are a field in any table."""
FOR_ACTIONS = {name: name for name in ACTION_FIELDS} | {
    "action_path": "action",
    "view_point": "action_view_point",
    "image_size": "size",
}
"""The columns that are a field in a table with an action mode."""
KINDS: dict[str, str] = {hint: hint for hint in HINTS} | {"vis": "blur"}
"""The columns that are a control if they hold files or objects. `vis` is NVIDIA's older name."""
CONTROLS = {input_name(name): hint for name, hint in KINDS.items()}
"""The columns that are a control in any table."""


@lru_cache(4096)
def letters(column: str) -> str:
    """A column's name without its case, spaces and dashes, which do not matter."""
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", column).lower())


_SPELLINGS = {letters(name): name for name in FIELDS | FOR_ACTIONS | KINDS | CONTROLS}
_SPELLINGS[letters("video_path")] = "video_path"


def spelling(column: str) -> str:
    """The name of the tables above that a column has. It is empty if the column has none."""
    return _SPELLINGS.get(letters(column), "")
