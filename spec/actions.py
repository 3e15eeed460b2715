"""Actions: the domains that Cosmos 3 knows, the units of their values, and a job's list of them."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from .base import View

MAX_ACTIONS = 10_000
"""The most actions of one job, over all of its chunks."""
MAX_WIDTH = 64
CHUNK_SIZE, MAX_CHUNK_SIZE = 16, 400
"""The usual and the greatest number of actions that the model handles at a time."""
MAX_VALUES = 120_000
"""The most numbers in a request's `action`. So many always fit into the body of a request."""

DOMAIN_PATTERN = r"^[a-z0-9][a-z0-9_.-]{0,62}$"

ActionMode = Literal["forward_dynamics", "inverse_dynamics", "policy"]
ActionSpace = Literal["normalized_unified_v1"]
ViewPoint = Literal["ego_view", "third_person_view", "wrist_view", "concat_view"]
Row = Annotated[
    list[Annotated[float, Field(strict=True, ge=-1e30, le=1e30)]],
    Field(min_length=1, max_length=MAX_WIDTH),
]

# NVIDIA's framework divides by no smaller range than this.
_LEAST_RANGE = 1e-8


class Domain(NamedTuple):
    """A kind of robot or vehicle, which has action projections of its own in the model."""

    id: Annotated[int, Field(ge=0)]
    """Its row in those projections."""
    width: Annotated[int, Field(ge=1, le=MAX_WIDTH)]
    """How many values an action has."""
    other_widths: tuple[int, ...] = ()
    """The widths that `raw_action_dim` may ask for instead."""
    raw: bool = False
    """True if the model takes its actions in real units, with no statistics."""


UNIFIED_WIDTH = 59
"""The values in one of Sim-Bimanual's actions, which have one form in every domain."""
_HEAD, _WRISTS, _GRIPPERS = (*range(9),), (*range(9, 18), *range(34, 43)), (33, 58)
_FINGERTIPS = (*range(18, 33), *range(43, 58))
_UNIFIED_SLOTS = {
    2: _HEAD,
    3: _HEAD + _WRISTS + _FINGERTIPS,
    15: _HEAD + _WRISTS + _GRIPPERS,
    16: _WRISTS + _GRIPPERS,
    22: _HEAD + _WRISTS + _GRIPPERS,
}


@functools.cache
def unified_slots(domain_id: int) -> frozenset[int]:
    """Return the columns of a Sim-Bimanual action that a domain fills. The others are zero."""
    return frozenset(_UNIFIED_SLOTS.get(domain_id, range(UNIFIED_WIDTH)))


# These are from NVIDIA's framework, with the older names that diffusers still uses.
DOMAINS = {
    name: domain
    for names, domain in {
        "av": Domain(1, 9, raw=True),
        "camera_pose": Domain(2, 9, raw=True),
        "hand_pose": Domain(3, 57),
        "pusht": Domain(4, 2),
        "libero": Domain(5, 10, other_widths=(7, 13)),
        "umi": Domain(6, 10),
        "bridge_orig_lerobot": Domain(7, 10),
        "droid_lerobot": Domain(8, 10, other_widths=(8,)),
        "robomind-franka": Domain(8, 10),
        "embodiment_b galbot": Domain(9, 30),
        "robomind-franka-dual": Domain(12, 20),
        "robomind-ur": Domain(13, 10),
        "agibotworld embodiment_c_gripper embodiment_c_gripper_ext": Domain(15, 29),
        "agibot_gear_gripper agibot_gear_gripper_ext geniesim3_g2a": Domain(15, 29),
        "xdof_yam molmoact2_yam abc_yam": Domain(16, 20),
        "robotwin robodojo": Domain(17, 14),
        "fractal": Domain(20, 10),
        "drawanything": Domain(21, 3),
        "behavior1k_lerobot": Domain(22, 23),
        "maniparena": Domain(23, 20),
        "webhumanaction_body": Domain(24, 57),
        "so101-molmo-midtrain-15hz": Domain(25, 10),
        "so100-molmo-midtrain-15hz": Domain(26, 10),
        "so101-bimanual-midtrain-conditional": Domain(27, 20),
        "geniesim3_g2a_joint": Domain(28, 16),
        "maniparena_mobile": Domain(29, 29),
        "robocasa": Domain(30, 10, other_widths=(15, 20)),
        "webhumanaction_hand": Domain(31, 48),
    }.items()
    for name in names.split()
}


class ActionStats(BaseModel):
    """The 1st and 99th percentile of each column. The model sees them as -1 and 1."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    q01: Row
    q99: Row

    @model_validator(mode="before")
    @classmethod
    def _widen_flat_columns(cls, values: Any) -> Any:
        """Use `min` and `max`, if given, for a column that seldom moves and so has equal
        percentiles."""
        match values:
            case {"q01": [*lows], "q99": [*highs], "min": [*least], "max": [*most]} if (
                len(lows) == len(highs) == len(least) == len(most)
            ):
                for column in range(len(lows)):
                    if lows[column] == highs[column]:
                        lows[column], highs[column] = least[column], most[column]
                return {"q01": lows, "q99": highs}
        return values

    @model_validator(mode="after")
    def _is_a_range(self) -> Self:
        if len(self.q01) != len(self.q99):
            raise ValueError(f"has {len(self.q01)} values in q01 and {len(self.q99)} in q99")
        for column, (low, high) in enumerate(zip(self.q01, self.q99, strict=True)):
            if low > high:
                raise ValueError(f"has q01 above q99 in column {column}; swap them")
        return self

    @property
    def unpadded_width(self) -> int:
        """The number of columns before the zeros with which OpenPI pads its statistics."""
        ranges = enumerate(zip(self.q01, self.q99, strict=True), 1)
        return max((count for count, bounds in ranges if any(bounds)), default=0)

    def normalize(self, rows: Iterable[Sequence[float]]) -> list[list[float]]:
        """Convert real units to the model's. As in NVIDIA's framework, outliers are not clamped."""
        ranges = list(zip(self.q01, self.q99, strict=True))
        return [
            [
                2 * (value - low) / max(high - low, _LEAST_RANGE) - 1 if high > low else -1.0
                for value, (low, high) in zip(row, ranges, strict=True)
            ]
            for row in rows
        ]

    def compress(self, row: Sequence[float], domain_id: int) -> list[float]:
        """Convert real units to Sim-Bimanual's, in which outliers grow only logarithmically."""
        converted = [0.0] * len(row)
        for column in unified_slots(domain_id):
            low, high = self.q01[column], self.q99[column]
            scaled = (row[column] - (low + high) / 2) / max((high - low) / 2, _LEAST_RANGE)
            converted[column] = math.asinh(scaled) / math.asinh(1)
        return converted

    def denormalize(self, rows: Iterable[Sequence[float]]) -> list[list[float]]:
        """Convert the model's units to real ones."""
        ranges = list(zip(self.q01, self.q99, strict=True))
        return [
            [
                (value + 1) / 2 * (high - low) + low
                for value, (low, high) in zip(row, ranges, strict=True)
            ]
            for row in rows
        ]


class Actions(View):
    """A job's artifact `actions`. Action i leads from frame i of the clip to frame i + 1."""

    data: list[list[float]]
    shape: tuple[int, int]
    """The number of actions, and the number of values in each."""
    domain_name: str
    normalized: bool
    """False if the job had statistics, and so the values are in real units."""
