"""Assigns each clip to the training, validation or test split."""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

from ...spec.errors import InvalidRequest
from ...spec.jsontext import brief
from ...spec.upload import inputs_of
from ..manifest.names import letters
from .samples import SPLITS, TEST_SPLITS, TRAIN, VALIDATION_SPLITS


def check_shares(shares: Mapping[str, float]) -> None:
    for name, share in shares.items():
        if name not in (TRAIN, *VALIDATION_SPLITS, *TEST_SPLITS):
            raise InvalidRequest(f"split: {brief(name)} is not a split; use val or test")
        if not 0 < share <= 1:
            raise InvalidRequest(f"split: {name}={share:g} is not a share; a tenth is 0.1")
    for names in VALIDATION_SPLITS, TEST_SPLITS:
        if len(same := shares.keys() & names) > 1:
            raise InvalidRequest(f"split: {' and '.join(sorted(same))} are one split; keep one")
    total = sum(shares.values())
    if (total > 1 or TRAIN in shares) and not math.isclose(total, 1):
        raise InvalidRequest(f"split: the shares add up to {total:g}; leave train out for the rest")


class Splitter:
    """Gives each sample its split. `survey` all samples first, and then `check`.

    With `shares`, the samples of a scene stay together, or those with one value in the column `by`.
    With `column`, that column names each sample's split.
    """

    def __init__(
        self, shares: Mapping[str, float] | None, by: str | None, column: str | None
    ) -> None:
        self._shares, self._by, self._column = shares or {}, by, column
        self._found: set[str] = set()
        self._has_the_column = False

    def survey(self, record: Mapping[str, Any]) -> None:
        self._found.add(self.split_of(record))
        named = self._column or self._by
        self._has_the_column |= named is None or bool(_cell(record, named))

    def check(self) -> Iterator[str]:
        """Refuse a column that no row has, and yield a warning for each split that is empty."""
        if not self._found:
            return
        if not self._has_the_column:
            flag, column = (
                ("split_column", self._column) if self._column else ("split_by", self._by)
            )
            raise InvalidRequest(f"{flag}: no row has a value in a column named {brief(column)}")
        expected = {*self._shares, TRAIN} if 0 < sum(self._shares.values()) < 1 else {*self._shares}
        groups = f"values of {self._by}" if self._by else "scenes"
        for name in sorted(expected - self._found):
            yield (
                f"The split {name} is empty, since too few {groups} fall into it. Change the "
                "shares, name each row's split with --split-column, or let the rows of a scene "
                "part with --split-by id"
            )

    def split_of(self, record: Mapping[str, Any]) -> str:
        if self._column is None:
            group = _cell(record, self._by) if self._by else ""
            return split_by_share(group or scene_of(record), self._shares)
        name = _cell(record, self._column).strip().lower()
        if name and name not in SPLITS:
            value = brief(_cell(record, self._column))
            raise InvalidRequest(
                f"split_column: row {brief(record['id'])} has {value}; use train, val or test"
            )
        return name or TRAIN


def scene_of(record: Mapping[str, Any]) -> str:
    """What a clip shares with its variants: its input, or else a control, or else its prompt."""
    # An upload's id is a hash of its bytes, so a file's name plays no part.
    request = json.loads(record["request"]) or json.loads(record["provenance"]).get("request", {})
    return next(iter(inputs_of(request).values()), None) or str(record["prompt"])


def split_by_share(group: str, shares: Mapping[str, float]) -> str:
    """The split of a group of rows. Exported datasets depend on this, so it must never change.

    The group gives a point from 0 to 1. Validation takes one end of that range and test the other,
    so a larger share only takes further groups from training.
    """
    point = int.from_bytes(hashlib.sha256(f"split {group}".encode()).digest()[:6]) / 2**48
    for name, share in shares.items():
        if name != TRAIN and (point if name in VALIDATION_SPLITS else 1 - point) < share:
            return name
    return TRAIN


def _cell(record: Mapping[str, Any], column: str) -> str:
    """The row's value in one of the user's columns, or its id, prompt or seed. Empty if none."""
    own = {name: record[name] for name in ("id", "prompt", "seed")}
    for name, value in (own if column == "id" else json.loads(record["metadata"]) | own).items():
        if letters(name) == letters(column) and value is not None:
            return str(value)
    return ""
