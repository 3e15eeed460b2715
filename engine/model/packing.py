"""Runs several generations through the tower as one sequence, in which none attends to another.

A block then launches as many kernels for all of them as it does for one.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from .attention import Segments, attend_ragged
from .transformer import Conditioning, GenerationTower


def run_packed(
    tower: GenerationTower, rows: Sequence[Tensor], conditionings: Sequence[Conditioning]
) -> list[Tensor]:
    """Return what `tower` gives for each pair of rows and conditioning, from one pass.

    All must attend densely, and have at most one control.
    """
    split, shapes = tower.split, [conditioning.shape for conditioning in conditionings]
    whole = [split.gather(x, *shape).flatten(0, 1) for x, shape in zip(rows, shapes, strict=True)]
    x = torch.cat(whole)[None]
    x = split.gather(tower(split.scatter(x), _pack(conditionings)), *x.shape[:2])
    parts = zip(torch.split(x[0], list(map(len, whole))), shapes, strict=True)
    return [split.scatter(torch.unflatten(part, 0, shape)) for part, shape in parts]


def _pack(conditionings: Sequence[Conditioning]) -> Conditioning:
    """Return the conditioning of one long sample, whose attention keeps the samples apart."""
    first = conditionings[0]
    samples = [
        (conditioning.shape[1], conditioning.text[:, index, :length])
        for conditioning in conditionings
        for index, length in enumerate(conditioning.text_lengths)
    ]
    queries = Segments.of([tokens for tokens, _ in samples], first.text.device)
    keys = Segments.of([tokens + text.shape[1] for tokens, text in samples], first.text.device)

    def attention(layer: int, control: int, q: Tensor, kv: Tensor, *_: object) -> Tensor:
        pairs = zip(torch.split(kv[0], queries.lengths), samples, strict=True)
        with_text = torch.cat([part for own, (_, text) in pairs for part in (own, text[layer])])
        return attend_ragged(q[0], with_text, queries, keys)[None]

    rotation = torch.cat([conditioning.rotation.flatten(0, 1) for conditioning in conditionings])[
        None
    ]
    no_text = first.text[:, :1, :0]
    return replace(first, rotation=rotation, text=no_text, text_lengths=(0,), attention=attention)
