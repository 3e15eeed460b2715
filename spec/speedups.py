"""The approximations that a request may ask for. Any of them combine."""

import re
from collections.abc import Sequence
from typing import Literal, get_args

Speedup = Literal["none", "fast", "cache", "fp8", "fp8_attention", "guidance_cache", "sparse"]
Speedups = Speedup | tuple[Speedup, ...]
"""One name, or several. One alone is never a tuple."""
FAST = ("cache", "fp8", "fp8_attention")
"""What `fast` stands for. NVIDIA's NIM runs these three kinds of approximation by default."""
CAUSAL = ("fp8", "fp8_attention")
"""All that a causal model can use, with its few steps, its short passes and no guidance."""


def parse_speedups(value: object) -> object:
    """Check a request's `speedup`, and return it as one name or a list of several."""
    # A flag, a form or a spreadsheet gives a list as text, with or without JSON's brackets.
    names = re.findall(r'[^][",\s]+', value) if isinstance(value, str) else value
    if isinstance(names, list | tuple) and all(name in get_args(Speedup) for name in names):
        if len(names) == 1:
            return names[0]
        if names and "none" not in names and len(set(names)) == len(names):
            return names
    raise ValueError(
        "is not allowed; it should be 'none', or one or more of 'fast', 'cache', 'fp8', "
        "'fp8_attention', 'guidance_cache' and 'sparse', each named once"
    )


def approximations(speedup: str | Sequence[str]) -> set[str]:
    """Return the approximations that a `speedup` asks for, with `fast` spelt out."""
    names = {speedup} if isinstance(speedup, str) else set(speedup)
    if "fast" in names:
        names.update(FAST)
    return names - {"none", "fast"}


def chosen_speedups(
    asked: Speedups | None, pool_default: Speedups, is_causal: bool = False
) -> Speedups:
    """Return what a job runs with: the request's `speedup` if it has one, or else the pool's.

    A recipe never holds `fast`, so it makes the same clip if that name comes to mean more.
    """
    chosen = approximations(pool_default if asked is None else asked)
    if is_causal:
        chosen.intersection_update(CAUSAL)
    names: list[Speedup] = sorted(name for name in get_args(Speedup) if name in chosen)
    if len(names) > 1:
        return tuple(names)
    return names[0] if names else "none"


def has_tolerance(speedup: Speedups) -> bool:
    """Return whether `attention_tolerance` applies to one of these approximations."""
    return "sparse" in approximations(speedup)
