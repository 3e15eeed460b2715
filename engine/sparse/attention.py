"""When each layer of a generation chooses its pages, attends to them, or stays dense.

Every rank holds the choices of all heads and branches, and decides from the same figures. So the
ranks agree, and a saved state is the same in every layout.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ...spec.architecture import TransformerConfig
from ...spec.sparse import PAGE, Tally
from ..model.attention import LayerAttention, attend
from ..parallel.mesh import Mesh
from ..parallel.tokens import own_heads
from ..state import State
from . import blocks
from .tiles import Tiles

DENSE_SHARE_OF_STEPS = 0.25
STEPS_PER_CHOICE = 6
# A choice fits its own sample better than other rows and later steps, so it aims below the
# tolerance.
AIM = 0.5
# Above this share of the blocks, rearranging and checking would cost about as much as is saved.
MOST_KEPT = 0.85


@dataclass(frozen=True)
class Choice:
    """How one layer attends."""

    due: int
    """The step at which it chooses again."""
    misses: int = 0
    """How many choices in a row were of no use. Each doubles the wait for the next."""
    kept: Tensor | None = None
    """`[branches, key heads, blocks, pages]`, or None if the layer is dense."""
    share: float = 1

    def missed(self, step: int) -> "Choice":
        return Choice(step + STEPS_PER_CHOICE * 2 ** (self.misses + 1), self.misses + 1)


@dataclass(frozen=True)
class Group:
    """Branches that see the same streams. In each layer they attend once for each control."""

    tokens: int
    """How many tokens are in one such call."""
    tiles: Sequence[Tiles | None]
    """Those of each call, or None if it has too few keys to choose from."""


Site = tuple[int, int, int]
"""A group, a layer and a control."""


class SparseAttention:
    """The sparse attention of one generation."""

    def __init__(
        self,
        config: TransformerConfig,
        groups: Sequence[Group],
        steps: int,
        tolerance: float,
        mesh: Mesh,
        forced_share: float | None = None,
    ) -> None:
        """With a `forced_share`, every layer keeps that much, whatever its check says."""
        self.first_step = math.ceil(DENSE_SHARE_OF_STEPS * steps)
        self.tally = Tally()
        self._config, self._groups, self._mesh = config, groups, mesh
        self._tolerance, self._forced_share = tolerance, forced_share
        self._step = 0
        self._tiles = {
            (number, layer, control): tiles
            for number, group in enumerate(groups)
            for layer in range(config.num_hidden_layers)
            for control, tiles in enumerate(group.tiles)
            if tiles
        }
        self.choices = dict.fromkeys(self._tiles, Choice(due=self.first_step))
        self._before: dict[int, tuple[dict[Site, Choice], Tally]] = {}

    @property
    def is_dense(self) -> bool:
        """Whether every layer attends as in an exact job at this step, and none chooses."""
        return all(each.kept is None and self._step < each.due for each in self.choices.values())

    def begin_step(self, step: int, branches: Sequence[int], remembered: Sequence[int]) -> None:
        """`branches` is how many run in each group. `state` can go back to a `remembered` step."""
        self._step = step
        self._before[step] = dict(self.choices), self.tally
        self._before = {each: was for each, was in self._before.items() if each in remembered}
        pairs = zip(branches, self._groups, strict=True)
        scores = sum(count * len(group.tiles) * group.tokens**2 for count, group in pairs)
        self.tally = self.tally.plus(Tally(scores=self._config.num_hidden_layers * scores))

    def forget(self, step: int) -> None:
        """Have the sparse layers choose again. Call it when the branches change."""
        for site, choice in self.choices.items():
            if choice.kept is not None:
                self.choices[site] = Choice(due=step)

    def for_batch(self, group: int, own: Sequence[int], active: Sequence[int]) -> LayerAttention:
        """The attention for this rank's batch, which holds the group's branches numbered `own`.

        Only the `active` branches count. Any other in the batch borrows the first one's choice.
        """
        places = [active.index(each) if each in active else 0 for each in own]
        # Under CFG parallelism, the ranks' batches together hold every branch in order.
        counted = active if self._mesh.cfg.size > 1 else [own.index(each) for each in active]
        return partial(self._attend, group, places, counted)

    def state(self, before: int | None = None) -> State:
        """The present state, or the one from just before a remembered step."""
        choices, tally = (self.choices, self.tally) if before is None else self._before[before]
        state: State = {"tally": torch.tensor(tally, dtype=torch.float64)}
        for site, each in choices.items():
            figures = torch.tensor([each.due, each.misses, each.share], dtype=torch.float64)
            kept = {} if each.kept is None else {"kept": _pack(each.kept)}
            state[str(site)] = {"figures": figures, **kept}
        return state

    def load(self, state: State) -> None:
        scores, skipped, error, fallbacks = state["tally"].tolist()
        self.tally = Tally(scores, skipped, error, int(fallbacks))
        for site, tiles in self._tiles.items():
            saved = state[str(site)]
            due, misses, share = saved["figures"].tolist()
            kept = _unpack(saved["kept"], tiles.pages) if "kept" in saved else None
            self.choices[site] = Choice(int(due), int(misses), kept, share)

    def _attend(
        self,
        group: int,
        places: Sequence[int],
        counted: Sequence[int],
        layer: int,
        control: int,
        q: Tensor,
        kv: Tensor,
        lengths: Sequence[int],
    ) -> Tensor:
        site, step = (group, layer, control), self._step
        if site not in self._tiles:
            return attend(q, kv, lengths)
        tiles, earlier = self._tiles[site], self.choices[site]
        samples = [(q[index], kv[index, :length]) for index, length in enumerate(lengths)]
        if chooses := step >= earlier.due:
            shares = self._of_all_ranks([blocks.weigh(*each, tiles) for each in samples], counted)
            self.choices[site] = self._choose(shares, tiles) or earlier.missed(step)
        if (choice := self.choices[site]).kept is None:
            return attend(q, kv, lengths)

        out, kept = torch.empty_like(q), choice.kept
        for axis in self._mesh.tensor, self._mesh.ulysses:
            kept = kept[:, own_heads(kept.shape[1], axis)]
        errors = [
            blocks.attend_kept(*sample, tiles, kept[place], step, own)
            for sample, place, own in zip(samples, places, out, strict=True)
        ]
        # Reading the error waits for the device, so that a bad result is never used.
        error = self._of_all_ranks(errors, counted).max().item()
        if error <= self._tolerance or self._forced_share:
            skipped = (1 - choice.share) * len(counted) * q.shape[1] ** 2
            self.tally = self.tally.plus(Tally(skipped=skipped, error=error))
            return out
        self.tally = self.tally.plus(Tally(fallbacks=1))
        self.choices[site] = earlier.missed(step) if chooses else Choice(due=choice.due)
        del out
        return attend(q, kv, lengths)

    def _choose(self, shares: Tensor, tiles: Tiles) -> Choice | None:
        """None if the layer is too dense to gain from a choice."""
        if self._forced_share:
            count = round((self._forced_share - tiles.share(0)) * len(tiles.keys) / PAGE)
            kept = blocks.heaviest(shares, max(count, 0))
        else:
            kept = blocks.all_but(shares, AIM * self._tolerance)
        share = tiles.share(kept.sum().item() / kept[..., 0].numel())
        if share > MOST_KEPT and not self._forced_share:
            return None
        return Choice(due=self._step + STEPS_PER_CHOICE, kept=kept, share=share)

    def _of_all_ranks(self, own: Sequence[Tensor], counted: Sequence[int]) -> Tensor:
        """From `[own key heads, ...]` for each of the batch, to `[branches, key heads, ...]`."""
        mesh = self._mesh
        by_head = mesh.tensor.gather(mesh.ulysses.gather(torch.stack(list(own), dim=1)))
        # Ranks that share a key head each have some of its query heads.
        by_head = by_head.view(self._config.num_key_value_heads, -1, *by_head.shape[1:]).mean(1)
        by_branch = mesh.cfg.gather(by_head.transpose(0, 1))
        return torch.stack([by_branch[each] for each in counted])


def _pack(kept: Tensor) -> Tensor:
    """Eight pages to a byte."""
    eights = F.pad(kept, (0, -kept.shape[-1] % 8)).view(*kept.shape[:-1], -1, 8)
    return (eights * _bits(kept.device)).sum(-1, dtype=torch.uint8)


def _unpack(packed: Tensor, pages: int) -> Tensor:
    return (packed[..., None] & _bits(packed.device)).flatten(-2)[..., :pages] != 0


def _bits(device: torch.device) -> Tensor:
    return (2 ** torch.arange(8, device=device)).to(torch.uint8)
