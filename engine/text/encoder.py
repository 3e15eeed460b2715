"""Tokenizes a recipe's prompts, and runs the text tower on those that are not in the cache."""

import torch
from torch import Tensor

from ...spec.recipe import Recipe
from ..model import linear
from ..model.transformer import TextTower
from ..parallel.mesh import Mesh
from ..parallel.tokens import own_keys_and_values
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
        """The prompt's token ids and, with guidance, the negative prompt's; and any warnings."""
        texts = {"prompt": recipe.prompt}
        if recipe.guided:
            texts["negative_prompt"] = recipe.negative_prompt
        prompts, warnings, limit = [], [], recipe.max_sequence_length
        for name, text in texts.items():
            ids = self._tokenizer.encode(text, recipe.system_prompt)
            if len(ids) > limit:
                warnings.append(
                    f"{name} was cut from {len(ids)} to {limit} tokens; "
                    "raise max_sequence_length to keep it whole"
                )
            prompts.append((*ids[:limit], *self._tokenizer.closing))
        return prompts, warnings

    def encode(self, prompts: list[TokenIds]) -> Tensor:
        """The keys and values, as `[layers, prompts, longest prompt, heads, head_dim]`.

        Each prompt is encoded alone, so that its bits do not depend on the others or on the cache.
        """
        encoded = [self._keys_and_values(ids) for ids in prompts]
        layers, _, *heads = encoded[0].shape
        text = encoded[0].new_zeros(layers, len(prompts), max(map(len, prompts)), *heads)
        for index, kv in enumerate(encoded):
            text[:, index, : kv.shape[1]] = kv
        return text

    def _keys_and_values(self, ids: TokenIds) -> Tensor:
        key = ids, linear.selected()  # The strategy holds the adapter and its scale.
        kv = self.cache.get(key)
        any_missed = self._any_hsdp_rank(kv is None)
        if kv is None:
            kv = self._run_tower(ids)
            self.cache.put(key, kv)
        elif any_missed:
            # Another rank is running the tower, and needs this rank's shard of every block.
            self._run_tower(ids[:1])
        return kv

    def _any_hsdp_rank(self, flag: bool) -> bool:
        """Whether `flag` is true on any of the ranks that share weights with this one."""
        if self._mesh.shard.size == 1:
            return flag
        return bool(self._mesh.shard.gather(torch.tensor([int(flag)], device=self._device)).any())

    def _run_tower(self, ids: TokenIds) -> Tensor:
        kv = self._tower(torch.tensor([ids], device=self._device))
        return own_keys_and_values(kv[:, 0], self._mesh.ulysses)
