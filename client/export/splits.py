"""Assigns each clip to the training, validation or test split."""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping

from ...spec.errors import InvalidRequest
from ...spec.jsontext import brief
from ...spec.upload import inputs_of
from ..manifest.names import letters
from .samples import SPLITS, TEST_SPLITS, TRAIN, VALIDATION_SPLITS, Sample


def check_shares(shares: Mapping[str, float]) -> None:
    """Refuse unknown splits, and shares that do not add up."""
    for name, share in shares.items():
        if name not in (TRAIN, *VALIDATION_SPLITS, *TEST_SPLITS):
            raise InvalidRequest(f"split: {brief(name)} is not a split; use val or test")
        if not 0 < share <= 1:
            raise InvalidRequest(f"split: {name}={share:g} is not a share; a tenth is 0.1")
    for names in VALIDATION_SPLITS, TEST_SPLITS:
        same = shares.keys() & names
        if len(same) > 1:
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

    def survey(self, sample: Sample) -> None:
        self._found.add(self.split_of(sample))
        named = self._column or self._by
        if named is None or _cell(sample, named):
            self._has_the_column = True

    def check(self) -> Iterator[str]:
        """Refuse a column that no row has, and yield a warning for each split that is empty."""
        if not self._found:
            return
        if not self._has_the_column:
            flag = "split_column" if self._column else "split_by"
            column = self._column or self._by
            raise InvalidRequest(f"{flag}: no row has a value in a column named {brief(column)}")
        expected = set(self._shares)
        if 0 < sum(self._shares.values()) < 1:
            expected.add(TRAIN)
        groups = f"values of {self._by}" if self._by else "scenes"
        for name in sorted(expected - self._found):
            yield (
                f"The split {name} is empty, since too few {groups} fall into it. Change the "
                "shares, name each row's split with --split-column, or let the rows of a scene "
                "part with --split-by id"
            )

    def split_of(self, sample: Sample) -> str:
        if self._column is None:
            group = _cell(sample, self._by) if self._by else ""
            return split_by_share(group or scene_of(sample), self._shares)
        name = _cell(sample, self._column).strip().lower()
        if name and name not in SPLITS:
            value = brief(_cell(sample, self._column))
            raise InvalidRequest(
                f"split_column: row {brief(sample.id)} has {value}; use train, val or test"
            )
        return name or TRAIN


def scene_of(sample: Sample) -> str:
    """Return what a clip shares with its variants: its episode, input, control or prompt."""
    if sample.group:  # An episode's cameras have different inputs.
        return sample.group.partition("/")[0]
    # An upload's id is a hash of its bytes, so a file's name plays no part.
    request = json.loads(sample.request) or sample.recipe  # Release 1 exported only the recipe.
    if views := request.get("views"):
        # The order of the cameras plays no part, and most rigs have the wide front one.
        leading = min(views, key=lambda view: ("front_wide" not in view["camera"], view["camera"]))
        return str(leading["control"])
    uploads = list(inputs_of(request).values())
    return uploads[0] if uploads else sample.prompt


def split_by_share(group: str, shares: Mapping[str, float]) -> str:
    """Return the split of a group of rows. Exported datasets depend on this, so it must not change.

    The group gives a point from 0 to 1. Validation takes one end of that range and test the other,
    so a larger share only takes further groups from training.
    """
    point = int.from_bytes(hashlib.sha256(f"split {group}".encode()).digest()[:6]) / 2**48
    for name, share in shares.items():
        distance = point if name in VALIDATION_SPLITS else 1 - point
        if name != TRAIN and distance < share:
            return name
    return TRAIN


def _cell(sample: Sample, column: str) -> str:
    """Return the row's value in a user's column, or its id, prompt or seed. It may be empty."""
    cells = {"id": sample.group or sample.id, "prompt": sample.prompt, "seed": sample.seed}
    if column != "id":
        cells = sample.user_metadata | cells
    for name, value in cells.items():
        if letters(name) == letters(column) and value is not None:
            return str(value)
    return ""
