"""Chooses the rows of a pilot, which `--sample` submits before the others."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

_CANDIDATES = 16


def spread(positions: Sequence[int], count: int, columns_of: Callable[[int], Any]) -> list[int]:
    """`count` of the positions, from all over the file. A larger count only adds to them.

    Of the next few candidates, it takes the one whose columns' values it has seen least.
    """
    order = (positions[index] for index in _scattered(len(positions)))
    candidates: dict[int, list[str]] = {}
    chosen, seen = [], Counter[str]()
    for _ in range(min(count, len(positions))):
        for position in itertools.islice(order, _CANDIDATES - len(candidates)):
            candidates[position] = [repr(item) for item in columns_of(position).items()]
        chosen.append(min(candidates, key=lambda each: sum(seen[v] for v in candidates[each])))
        seen.update(candidates.pop(chosen[-1]))
    return chosen


def _scattered(total: int) -> Iterator[int]:
    """Each number below `total` once. Steps of the golden ratio keep every start of it even."""
    step = round(total * (math.sqrt(5) - 1) / 2)
    while math.gcd(step, total) > 1:
        step += 1
    return (index * step % total for index in range(total))
