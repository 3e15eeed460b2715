"""How long the ranks may take over a command before they count as hung."""

from dataclasses import dataclass
from typing import Self

from ...spec import cost
from ...spec.plan import GroupPlan
from ...spec.recipe import Recipe
from ...spec.request import MAX_PROMPT_TOKENS

# These rates are far below those of any real device, so that only a hang misses a deadline.
_SLOWEST_FLOPS = {"cuda": 5e12, "cpu": 2e9}
_SLOWEST_SCREENING = 100  # This is in characters a second. The blocklist's fuzzy matching is slow.


@dataclass
class Allowances:
    """The seconds that each command on a chunk of one job may take, beyond the base timeout."""

    recipe: Recipe
    begin: float
    step: float
    decode: float
    slowest_step: float = 0

    @classmethod
    def estimate(cls, plan: GroupPlan, recipe: Recipe) -> Self:
        """Return the times that the job's arithmetic would take on a very slow device."""
        model, rate = plan.card.architecture, _SLOWEST_FLOPS[plan.device]
        characters = max(map(len, (*recipe.prompts, recipe.negative_prompt)))
        text_tokens = min(recipe.max_sequence_length or MAX_PROMPT_TOKENS, characters)
        width, height = recipe.actions.canvas if recipe.actions else (recipe.width, recipe.height)
        control_frames = recipe.controls_a_camera * recipe.chunk_shape[2]
        encoded_frames = recipe.input_frames + recipe.chunk_overlap + control_frames
        encoding = cost.decode_flops(model, width, height, max(encoded_frames, 1))
        prompts = 2 * cost.pass_flops(model, text_tokens)
        step = 2 * cost.step_flops(model, recipe, text_tokens)
        storing = 2 * step if recipe.is_causal else 0
        # A causal chunk has no first frame of its own, which the VAE's arithmetic starts with.
        decoded_frames = recipe.chunk_shape[2] + (1 if recipe.is_causal else 0)
        return cls(
            recipe,
            begin=(recipe.cameras * (prompts + encoding) + storing) / rate,
            step=step / rate,
            decode=cost.decode_flops(model, recipe.width, recipe.height, decoded_frames) / rate,
        )


def screened_texts(recipe: Recipe) -> tuple[str, ...]:
    """Return the texts that the guardrails must see."""
    captions = dict.fromkeys(view.caption for view in recipe.views)
    return tuple(text for text in (recipe.system_prompt, recipe.prompt, *captions) if text)


def screening_seconds(texts: tuple[str, ...]) -> float:
    return sum(map(len, texts)) / _SLOWEST_SCREENING
