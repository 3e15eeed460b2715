"""When each layer of a generation chooses its pages, attends to them, or stays dense.

Every rank holds the choices of all heads and branches, and decides from the same figures. So the
ranks agree, and a saved state is the same in every layout.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...spec.architecture import TransformerConfig
from ...spec.tally import Tally
from ..guard import Guard, OwnBranches
from ..kernels.ops import Fp8Heads
from ..model.attention import LayerAttention, dense
from ..parallel.mesh import Mesh
from ..parallel.tokens import own_heads
from ..state import State, tally_from_tensor, tally_to_tensor
from . import blocks
from .tiles import Tiles

DENSE_SHARE_OF_STEPS = 0.25
STEPS_PER_CHOICE = 6
# A choice fits its own sample better than other rows and later steps, so it aims for only this
# share of the tolerance.
TARGET_SHARE_OF_TOLERANCE = 0.5
# Above this share of the blocks, rearranging and checking would cost about as much as is saved.
MOST_KEPT = 0.85


@dataclass(frozen=True)
class LayerChoice:
    """How one layer attends."""

    due: int
    """The step at which it chooses again."""
    misses: int = 0
    """How many choices in a row were of no use. Each doubles the wait for the next."""
    kept: Tensor | None = None
    """`[branches, key heads, blocks, pages]`, or None if the layer is dense."""
    share: float = 1

    def missed(self, step: int) -> "LayerChoice":
        """Return the choice after one that was of no use: dense, with a longer wait."""
        return LayerChoice(step + STEPS_PER_CHOICE * 2 ** (self.misses + 1), self.misses + 1)


class AttentionCall(NamedTuple):
    """One of the attention calls that a layer makes in a step."""

    group: int
    control: int
    in_fp8: bool
    """FP8 attention has pages of another size, and so its own choices."""


Site = tuple[int, AttentionCall]
"""A layer, and one of its calls."""


class BlockSparseAttention:
    """The sparse attention of one generation."""

    def __init__(
        self,
        config: TransformerConfig,
        tiles: Mapping[AttentionCall, Tiles],
        steps: int,
        tolerance: float,
        mesh: Mesh,
        forced_share: float | None = None,
    ) -> None:
        """Start with every layer dense. A call that has no `tiles` stays so.

        With a `forced_share`, every layer keeps that much, whatever its check says.
        """
        self.first_step = math.ceil(DENSE_SHARE_OF_STEPS * steps)
        self.guard = Guard(config, mesh, math.inf if forced_share else tolerance)
        self._tiles, self._mesh = tiles, mesh
        self._tolerance, self._forced_share = tolerance, forced_share
        self._step = 0
        sites = [(layer, call) for layer in range(config.num_hidden_layers) for call in tiles]
        self.choices = dict.fromkeys(sites, LayerChoice(due=self.first_step))
        self._before: dict[int, tuple[dict[Site, LayerChoice], Tally]] = {}

    @property
    def is_dense(self) -> bool:
        """Whether every layer attends as in an exact job at this step, and none chooses."""
        return all(
            choice.kept is None and self._step < choice.due for choice in self.choices.values()
        )

    def begin_step(self, step: int, scores: int, remembered: Sequence[int]) -> None:
        """Count a step with this many `scores`. `state` can go back to a `remembered` step."""
        self._step = step
        self._before[step] = dict(self.choices), self.guard.tally
        self._before = {past: saved for past, saved in self._before.items() if past in remembered}
        self.guard.count(scores)

    def forget(self, step: int) -> None:
        """Have the sparse layers choose again. AttentionCall it when the branches change."""
        for site, choice in self.choices.items():
            if choice.kept is not None:
                self.choices[site] = LayerChoice(due=step)

    def for_branches(self, branches: OwnBranches) -> LayerAttention:
        """Return the attention for a pass of these branches."""
        return partial(self._attend, branches)

    def state(self, before: int | None = None) -> State:
        """Return the present state, or the one from just before a remembered step."""
        choices, tally = self.choices, self.guard.tally
        if before is not None:
            choices, tally = self._before[before]
        state: State = {"tally": tally_to_tensor(tally)}
        for site, choice in choices.items():
            figures = torch.tensor([choice.due, choice.misses, choice.share], dtype=torch.float64)
            saved = {"figures": figures}
            if choice.kept is not None:
                saved["kept"] = _pack(choice.kept)
            state[_name(site)] = saved
        return state

    def load(self, state: State) -> None:
        """Keep the saved choices if they are for the same calls. Otherwise layers choose anew.

        The calls differ where the guidance cache or FP8 attention is on in only one of two layouts.
        """
        self.guard.tally = tally_from_tensor(state["tally"])
        if state.keys() - {"tally"} != set(map(_name, self.choices)):
            return
        for layer, call in self.choices:
            saved = state[_name((layer, call))]
            due, misses, share = saved["figures"].tolist()
            kept = _unpack(saved["kept"], self._tiles[call].pages) if "kept" in saved else None
            self.choices[layer, call] = LayerChoice(int(due), int(misses), kept, share)

    def _attend(
        self,
        branches: OwnBranches,
        layer: int,
        control: int,
        q: Tensor,
        kv: Tensor,
        lengths: Sequence[int],
        fp8: Fp8Heads | None,
    ) -> Tensor:
        call, step = AttentionCall(branches.group, control, fp8 is not None), self._step
        attend_densely = partial(dense, layer, control, q, kv, lengths, fp8)
        if call not in self._tiles:
            return attend_densely()
        site, tiles = (layer, call), self._tiles[call]
        earlier = self.choices[site]
        samples = [(q[index], kv[index, :length]) for index, length in enumerate(lengths)]
        chooses = step >= earlier.due
        if chooses:
            weighed = [blocks.weigh(*sample, tiles) for sample in samples]
            shares = self.guard.of_all_ranks(weighed, branches)
            self.choices[site] = self._choose(shares, tiles) or earlier.missed(step)
        choice = self.choices[site]
        if choice.kept is None:
            return attend_densely()

        out, kept, errors = torch.empty_like(q), choice.kept, []
        for axis in self._mesh.tensor, self._mesh.ulysses:
            kept = kept[:, own_heads(kept.shape[1], axis)]
        for index, branch in enumerate(branches.own):
            # A branch that has no weight at this step borrows the first one's choice.
            pages = kept[branches.active.index(branch) if branch in branches.active else 0]
            rounded = fp8.sample(index) if fp8 else None
            errors.append(
                blocks.attend_kept(*samples[index], tiles, pages, step, out[index], rounded)
            )
        if self.guard.accepts(errors, branches, (1 - choice.share) * q.shape[1] ** 2):
            return out
        self.choices[site] = earlier.missed(step) if chooses else LayerChoice(due=choice.due)
        del out
        return attend_densely()

    def _choose(self, shares: Tensor, tiles: Tiles) -> LayerChoice | None:
        """Choose the pages to keep, or return None if the layer is too dense to gain from that."""
        if self._forced_share:
            count = round((self._forced_share - tiles.share(0)) * len(tiles.keys) / tiles.page)
            kept = blocks.heaviest(shares, max(count, 0))
        else:
            kept = blocks.all_but(shares, TARGET_SHARE_OF_TOLERANCE * self._tolerance)
        share = tiles.share(kept.sum().item() / kept[..., 0].numel())
        if share > MOST_KEPT and not self._forced_share:
            return None
        return LayerChoice(due=self._step + STEPS_PER_CHOICE, kept=kept, share=share)


def _name(site: Site) -> str:
    """Return a site's name in a saved state."""
    layer, (group, control, in_fp8) = site
    name = str((group, layer, control))
    return f"{name} in FP8" if in_fp8 else name


def _pack(kept: Tensor) -> Tensor:
    """Pack a mask of pages into bytes, eight to each."""
    eights = F.pad(kept, (0, -kept.shape[-1] % 8)).view(*kept.shape[:-1], -1, 8)
    return (eights * _bits(kept.device)).sum(-1, dtype=torch.uint8)


def _unpack(packed: Tensor, pages: int) -> Tensor:
    return (packed[..., None] & _bits(packed.device)).flatten(-2)[..., :pages] != 0


def _bits(device: torch.device) -> Tensor:
    return (2 ** torch.arange(8, device=device)).to(torch.uint8)
