"""Chooses the statistics of a job's actions, and refuses actions whose units are in doubt.

The model takes any numbers without complaint, so wrong units would go unnoticed.
"""

import math
import statistics
from collections.abc import Collection, Sequence

from .actions import ActionStats
from .card import ModelCard
from .errors import InvalidRequest
from .request import JobRequest

Rows = Sequence[Sequence[float]]

# Normalised values are mostly from -1 to 1, and a raw pose moves by a few metres at most.
_SMALL, _LARGE, _LARGE_IF_RAW, _ABSURD = 0.1, 3, 10, 1e6
# Sim-Bimanual's statistics are of all robots together, and its normaliser expects outliers.
_LARGE_IF_COMPRESSED = 10
_ROUNDING = 1e-6
_REMEDY = 'give the action_stats that the model was trained with, or "none" to send it as it is'


def stats_for(request: JobRequest, card: ModelCard, name: str, width: int) -> ActionStats | None:
    """Return the request's statistics, or else the checkpoint's, for `width` columns."""
    own = card.action_stats
    stats = request.action_stats or (own.get(name) if isinstance(own, dict) else own)
    if not isinstance(stats, ActionStats):
        return None
    # NVIDIA's file for UMI covers two arms, and its framework uses the first.
    two_arms = name == "umi" and len(stats.q01) == 2 * width
    if not (two_arms or stats.unpadded_width <= width <= len(stats.q01)):
        whose = "these" if request.action_stats else f"those in the reelq.json of {card.name}"
        raise InvalidRequest(
            f"action_stats: {whose} have {stats.unpadded_width} values, and {name} takes {width}"
        )
    return ActionStats(q01=stats.q01[:width], q99=stats.q99[:width])


def require_within_stats(field: str, rows: Rows, stats: ActionStats) -> None:
    """Refuse values that the statistics do not describe. Recordings do have a few outliers."""
    columns = zip(zip(*rows, strict=True), zip(*stats.normalize(rows), strict=True), strict=True)
    for column, (values, normalized) in enumerate(columns):
        low, high = stats.q01[column], stats.q99[column]
        if low == high:
            if any(
                not math.isclose(value, low, abs_tol=_ROUNDING, rel_tol=_ROUNDING)
                for value in values
            ):
                raise InvalidRequest(
                    f"action_stats: q01 and q99 of column {column} are both {low:g}, which gives "
                    f"no scale for the other values in {field}; add min and max, or widen them"
                )
            continue
        sizes = [abs(value) for value in normalized]
        if statistics.median(sizes) > _LARGE or max(sizes) > _ABSURD:
            raise InvalidRequest(
                f"action_stats: under them, column {column} of {field} reaches {max(sizes):.3g}, "
                f"where the model expects -1 to 1; check the units, and {_REMEDY}"
            )


def require_unified_within_stats(
    rows: Rows, slots: Sequence[Collection[int]], stats: ActionStats
) -> None:
    """Refuse Sim-Bimanual's actions if most of a column lies far outside its statistics.

    `slots` has the columns that each row uses.
    """
    normalized = stats.normalize(rows)
    for column in range(len(stats.q01)):
        pairs = zip(normalized, slots, strict=True)
        sizes = [abs(row[column]) for row, used in pairs if column in used]
        if sizes and statistics.median(sizes) > _LARGE_IF_COMPRESSED:
            raise InvalidRequest(
                f"action: column {column} is mostly far outside the model's range of "
                f"{stats.q01[column]:.3g} to {stats.q99[column]:.3g}; give metres, or set "
                "action_space to normalized_unified_v1 if the actions are normalised already"
            )


def require_model_units(field: str, rows: Rows, card: ModelCard, name: str) -> None:
    """Refuse values that come without statistics, and do not look like the model's own."""
    sizes = [max(map(abs, column)) for column in zip(*rows, strict=True)]
    largest = max(sizes)
    reach = f"column {sizes.index(largest)} reaches {largest:.3g}"
    # DROID's policies take joint angles as they are.
    if card.all_domains[name].raw or (name, len(sizes)) == ("droid_lerobot", 8):
        # A domain that the checkpoint declares may have any units.
        if largest > _LARGE_IF_RAW and name not in card.domains:
            raise InvalidRequest(
                f"{field}: {reach}, and {name} takes metres and radians; convert it, or set "
                'action_stats to "none" to send it as it is'
            )
        return
    # A rotation and a gripper are near 1 in any units, so only the translation tells.
    motion = max(sizes[:3])
    if largest > _LARGE:
        cause = reach
    elif field == "action" and 0 < motion < _SMALL:
        cause = f"its motion is at most {motion:.2g}"
    elif name != "libero" and has_true_rotations(rows):  # LIBERO's statistics leave them alone.
        cause = "columns 3 to 8 are a true rotation"
    else:
        return
    raise InvalidRequest(
        f"{field}: this does not look normalised, since {cause}; check the units, and {_REMEDY}"
    )


def has_true_rotations(rows: Rows) -> bool:
    """Return whether the poses turn and have columns of length 1, which normalising would
    stretch."""
    if len(rows[0]) < 9:
        return False
    axes = [axis for row in rows for axis in (row[3:6], row[6:9])]
    turns = any(max(map(abs, axis)) < 1 - _ROUNDING for axis in axes)
    return turns and all(math.isclose(math.hypot(*axis), 1, abs_tol=1e-4) for axis in axes)
