"""Groups tokens that are close in space and time: queries into blocks, and keys into pages."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ...spec.sparse import BLOCK, PAGE


@dataclass(frozen=True)
class Tiles:
    """The tokens of one attention call, by their indexes. The text is not among them."""

    blocks: Tensor
    """`[blocks, BLOCK]`. Each block is shuffled, so any run of its rows is a fair sample of it."""
    rows: Tensor
    """`[tokens]`: where each token is in `blocks`, flattened."""
    keys: Tensor
    """`[tokens]`: the pages that may be left out, and then the keys that are always kept."""
    pages: int
    """How many pages may be left out."""
    page: int
    """How many keys a page has."""

    @classmethod
    def of(
        cls, positions: Sequence[Tensor], optional: Tensor, device: torch.device, page: int = PAGE
    ) -> Self | None:
        """Tile the streams with these positions. `optional` marks the keys that may be left out.

        Return None if there are too few such keys to choose from.
        """
        pages = int(optional.sum()) // page
        if pages < 2:
            return None
        # Streams share positions. Moving them apart in time gives each its own tiles.
        gap = torch.tensor([2 * float(torch.cat(list(positions)).max()) + 1, 0, 0])
        places = torch.cat([stream + index * gap for index, stream in enumerate(positions)])
        tokens = torch.arange(len(places))
        order = _in_tiles(tokens, places, BLOCK)
        # The last block is filled up with tokens of the one before.
        spare = -len(order) % BLOCK
        blocks = torch.cat([order[: spare - BLOCK], order[-BLOCK:]]).view(-1, BLOCK)
        shuffle = torch.rand(blocks.shape, generator=torch.Generator().manual_seed(0))
        blocks = blocks.gather(1, shuffle.argsort(stable=True))
        rows = torch.empty_like(tokens).scatter_reduce(
            0, blocks.flatten(), torch.arange(blocks.numel()), "amin", include_self=False
        )
        keys = torch.cat([_in_tiles(tokens[optional], places, page), tokens[~optional]])
        return cls(blocks.to(device), rows.to(device), keys.to(device), pages, page)

    def share(self, pages: float) -> float:
        """Return the share of the keys that a block attends to, with this many optional pages."""
        return 1 - (self.pages - pages) * self.page / len(self.keys)


def _in_tiles(tokens: Tensor, places: Tensor, size: int) -> Tensor:
    """Order tokens as a k-d tree does, so that each run of `size` is a box with similar sides."""
    if len(tokens) <= size:
        return tokens
    own = places[tokens]
    longest = (own.amax(0) - own.amin(0)).argmax()
    tokens = tokens[own[:, longest].argsort(stable=True)]
    half = math.ceil(len(tokens) / size) // 2 * size
    return torch.cat([_in_tiles(part, places, size) for part in (tokens[:half], tokens[half:])])
