"""Assigns each row to the training, validation or test split."""

import hashlib
import math
from collections.abc import Mapping

from ...spec.errors import InvalidRequest
from ...spec.jsontext import brief

TRAIN = "train"
_VALIDATION = ("val", "valid", "validation", "dev")
_TEST = ("test", "testing", "eval", "evaluation")
SPLITS = (TRAIN, "training", *_VALIDATION, *_TEST)
"""The names that `datasets` knows. It would silently drop a split with any other."""


def check_shares(shares: Mapping[str, float]) -> None:
    for name, share in shares.items():
        if name not in (TRAIN, *_VALIDATION, *_TEST):
            raise InvalidRequest(f"split: {brief(name)} is not a split; use val or test")
        if not 0 < share <= 1:
            raise InvalidRequest(f"split: {name}={share:g} is not a share; a tenth is 0.1")
    for names in _VALIDATION, _TEST:
        if len(same := shares.keys() & names) > 1:
            raise InvalidRequest(f"split: {' and '.join(sorted(same))} are one split; keep one")
    total = sum(shares.values())
    if (total > 1 or TRAIN in shares) and not math.isclose(total, 1):
        raise InvalidRequest(f"split: the shares add up to {total:g}; leave train out for the rest")


def split_by_share(row_id: str, shares: Mapping[str, float]) -> str:
    """Exported datasets depend on this, so it must never change.

    The id gives a point from 0 to 1. Validation takes one end of that range and test the other,
    so a larger share only takes further rows from training.
    """
    point = int.from_bytes(hashlib.sha256(f"split {row_id}".encode()).digest()[:6]) / 2**48
    for name, share in shares.items():
        if name != TRAIN and (point if name in _VALIDATION else 1 - point) < share:
            return name
    return TRAIN


def split_by_column(row_id: str, value: object) -> str:
    """Empty if the row has no value."""
    name = str("" if value is None else value).strip().lower()
    if name and name not in SPLITS:
        raise InvalidRequest(
            f"split_column: row {brief(row_id)} has {brief(value)}; use train, val or test"
        )
    return name
