"""Tokenizes a recipe's prompts, and runs the text tower on those that are not in the cache."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...spec.errors import InvalidRequest
from ...spec.recipe import Recipe
from ...spec.request import MAX_PROMPT_TOKENS
from ..model import linear
from ..model.transformer import TextTower
from ..parallel.mesh import Mesh
from ..parallel.tokens import TokenSplit, own_keys_and_values
from .cache import TextCache, TokenIds
from .tokenizer import Tokenizer

# A prompt with more tokens than this is not limited by kernel launches, so it is encoded alone.
_SHORT_TOKENS = 256


class PendingPrompt(NamedTuple):
    """A prompt that is not encoded yet, and where its keys and values are to go."""

    ids: TokenIds
    strategy: linear.Strategy
    destination: Tensor


class TextEncoder:
    """Turns prompts into the keys and values that the generation tower attends to."""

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
        """Return the token ids of each camera's prompt and of any negative one, and warnings."""
        texts = {f"views.{index}.prompt": view.prompt for index, view in enumerate(recipe.views)}
        texts = texts or {"prompt": recipe.prompt}
        if recipe.guided:
            texts["negative_prompt"] = recipe.negative_prompt
        prompts, warnings, limit = [], [], recipe.max_sequence_length
        for name, text in texts.items():
            ids = self._tokenizer.encode(text, recipe.system_prompt)
            if limit is None and len(ids) > MAX_PROMPT_TOKENS:
                raise InvalidRequest(
                    f"{name}: it has {len(ids):,} tokens, over the limit of {MAX_PROMPT_TOKENS:,}; "
                    "shorten it, or set max_sequence_length to have it cut"
                )
            if limit and len(ids) > limit:
                warnings.append(
                    f"{name} was cut from {len(ids)} to {limit} tokens; "
                    "raise max_sequence_length to keep it whole"
                )
            prompts.append((*ids[:limit], *self._tokenizer.closing))
        return prompts, warnings

    def encode(self, prompts: list[TokenIds], pending: list[PendingPrompt] | None = None) -> Tensor:
        """Return the keys and values, as `[layers, prompts, longest prompt, heads, head_dim]`.

        Each prompt is encoded alone, so that its bits do not depend on the others or on the cache.
        If `pending` is given, a short new prompt is only added to it, for `encode_pending`.
        """
        config, strategy = self._tower.config, linear.selected()
        shape = config.num_hidden_layers, len(prompts), max(map(len, prompts))
        key_heads = TokenSplit(config, self._mesh.tensor, self._mesh.ulysses).key_heads
        heads = 2 * key_heads, config.head_dim
        text = torch.zeros(*shape, *heads, dtype=self._tower.embedding.dtype, device=self._device)
        for index, ids in enumerate(prompts):
            destination = text[:, index, : len(ids)]
            if pending is None or len(ids) > _SHORT_TOKENS or (ids, strategy) in self.cache:
                destination.copy_(self._keys_and_values(ids))
            else:
                pending.append(PendingPrompt(ids, strategy, destination))
        return text

    def encode_pending(self, pending: Sequence[PendingPrompt], together: bool) -> None:
        """Encode the prompts that `encode` left for later.

        With `together` they share a pass. That changes their bits, so they are not cached.
        """
        passes: dict[tuple[linear.Strategy, TokenIds], list[PendingPrompt]] = defaultdict(list)
        for prompt in pending:
            key = () if together else prompt.ids
            passes[prompt.strategy, key].append(prompt)
        for (strategy, _), own in passes.items():
            prompts = list(dict.fromkeys(prompt.ids for prompt in own))
            with linear.using(strategy):
                if len(prompts) == 1:
                    kv = self._keys_and_values(prompts[0])[:, None]
                else:
                    kv = self._run(prompts)
            for prompt in own:
                prompt.destination.copy_(kv[:, prompts.index(prompt.ids), : len(prompt.ids)])

    def _keys_and_values(self, ids: TokenIds) -> Tensor:
        key = ids, linear.selected()  # The strategy holds the adapter and its scale.
        kv = self.cache.get(key)
        any_missed = self._any_hsdp_rank(kv is None)
        if kv is None:
            kv = self._run([ids])[:, 0]
            self.cache.put(key, kv)
        elif any_missed:
            # Another rank is running the tower, and needs this rank's shard of every block.
            self._run([ids[:1]])
        return kv

    def _any_hsdp_rank(self, flag: bool) -> bool:
        """Return whether `flag` is true on any of the ranks that share weights with this one."""
        if self._mesh.shard.size == 1:
            return flag
        return bool(self._mesh.shard.gather(torch.tensor([int(flag)], device=self._device)).any())

    def _run(self, prompts: list[TokenIds]) -> Tensor:
        """Run the tower on padded prompts. It is causal, so the padding changes no prompt's
        result."""
        longest = max(map(len, prompts))
        padded = [ids + (0,) * (longest - len(ids)) for ids in prompts]
        kv = self._tower(torch.tensor(padded, device=self._device))
        return own_keys_and_values(kv, self._mesh.ulysses)
