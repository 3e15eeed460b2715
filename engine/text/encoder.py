"""From a recipe's prompts to the keys and values that the generation tower attends to."""

import torch
from torch import Tensor

from ...spec.recipe import Recipe
from ..model.transformer import TextTower
from ..parallel.mesh import Mesh
from ..parallel.tokens import TokenSplit, own_keys_and_values
from .cache import TextCache, TokenIds
from .tokenizer import Tokenizer


class TextEncoder:
    def __init__(
        self,
        tokenizer: Tokenizer,
        tower: TextTower,
        cache: TextCache,
        mesh: Mesh,
        device: torch.device,
    ) -> None:
        self.cache = cache
        self._tokenizer, self._tower, self._mesh, self._device = tokenizer, tower, mesh, device

    def tokenize(self, recipe: Recipe) -> tuple[list[TokenIds], list[str]]:
        """The token ids of each guidance branch, and a warning for each that was cut."""
        texts = {"prompt": recipe.prompt}
        if recipe.guided:
            texts["negative_prompt"] = recipe.negative_prompt
        branches, warnings, limit = [], [], recipe.max_sequence_length
        for name, text in texts.items():
            ids = self._tokenizer.encode(text, recipe.system_prompt)
            if len(ids) > limit:
                warnings.append(
                    f"{name} was cut from {len(ids)} to {limit} tokens; "
                    "raise max_sequence_length to keep it whole"
                )
            branches.append((*ids[:limit], *self._tokenizer.closing))
        return branches, warnings

    def encode(self, branches: list[TokenIds]) -> Tensor:
        """`[layers, branches, longest, heads, head_dim]`. Each runs alone, so no bit varies."""
        encoded = [self._keys_and_values(ids) for ids in branches]
        layers, _, *heads = encoded[0].shape
        text = encoded[0].new_zeros(layers, len(branches), max(map(len, branches)), *heads)
        for branch, kv in enumerate(encoded):
            text[:, branch, : kv.shape[1]] = kv
        return text

    def _keys_and_values(self, ids: TokenIds) -> Tensor:
        kv = self.cache.get(ids)
        if kv is None:
            self._any_sharer_missed(True)
            kv = self._run_tower(ids)
            self.cache.put(ids, kv)
        elif self._any_sharer_missed(False):
            self._run_tower(ids[:1])  # That rank needs our shards of every block.
        return kv

    def _any_sharer_missed(self, missed: bool) -> bool:
        if self._mesh.shard.size == 1:
            return missed
        return bool(self._mesh.shard.gather(torch.tensor([int(missed)], device=self._device)).any())

    def _run_tower(self, ids: TokenIds) -> Tensor:
        split = TokenSplit(self._tower.config, 1, len(ids), self._mesh.tensor)
        kv = self._tower(torch.tensor([ids], device=self._device), split)
        return own_keys_and_values(kv[:, 0], self._mesh.ulysses)
