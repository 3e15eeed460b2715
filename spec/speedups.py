"""The approximations that a request may ask for, and which of them combine."""

import re
from collections.abc import Sequence
from typing import Literal, get_args

Speedup = Literal["none", "fp8", "cache", "sparse"]
Speedups = Speedup | tuple[Speedup, ...]
"""One approximation, or several that combine. One alone is never a tuple."""
COMBINED: tuple[tuple[Speedup, ...], ...] = (("fp8", "sparse"), ("cache", "sparse"))


def parse_speedups(value: object) -> object:
    """Check a request's `speedup`, and return it as one name or a list of several."""
    # A flag, a form or a spreadsheet gives a list as text, with or without JSON's brackets.
    names = re.findall(r'[^][",\s]+', value) if isinstance(value, str) else value
    if isinstance(names, list | tuple) and all(name in get_args(Speedup) for name in names):
        if len(names) == 1:
            return names[0]
        if tuple(sorted(names)) in COMBINED:
            return names
    raise ValueError(
        "is not allowed; it should be 'sparse', 'none', 'fp8' or 'cache', or a list of "
        "'sparse' with either 'fp8' or 'cache'"
    )


def approximations(speedup: str | Sequence[str]) -> set[str]:
    """The names in a `speedup`, which is one of them or a list."""
    return ({speedup} if isinstance(speedup, str) else set(speedup)) - {"none"}


def chosen_speedups(asked: Speedups | None, pool_default: Speedups) -> Speedups:
    """What a job runs with: the request's `speedup` if it has one, or else the pool's."""
    chosen = pool_default if asked is None else asked
    return tuple(sorted(chosen)) if isinstance(chosen, tuple) else chosen


def has_tolerance(speedup: Speedups) -> bool:
    """Whether `attention_tolerance` applies to one of these approximations."""
    return "sparse" in approximations(speedup)
