"""What a pool's model can do, as callers see it."""

from typing import Any, Literal

from .actions import ActionMode
from .admission import largest_size
from .base import View
from .card import Defaults, ModelCard, Policy
from .causal import example_fields, window_defaults
from .chunks import MAX_VIDEO_TOKENS
from .errors import InvalidRequest
from .request import MAX_CHUNK_FRAMES, MAX_FRAMES, MAX_PROMPT_CHARACTERS, MAX_STEPS, JobRequest
from .resolve import fixed_values, resolve
from .sizes import MAX_SIDE
from .upload import NOT_UPLOADED

Mode = Literal[
    "text_to_video",
    "text_to_image",
    "image_to_video",
    "video_to_video",
    "sound",
    "transfer",
    "views",
    ActionMode,
]

_IMAGE, _VIDEO = f"image_{NOT_UPLOADED}", f"video_{NOT_UPLOADED}"
_EXAMPLES: dict[Mode, dict[str, Any]] = {
    "text_to_video": {},
    "text_to_image": {"num_frames": 1},
    "image_to_video": {"input": _IMAGE},
    "video_to_video": {"input": _VIDEO},
    "sound": {"generate_sound": True},
    "transfer": {"input": _VIDEO, "controls": {"edge": {}}},
}


class ModelLimits(View):
    max_side: int = MAX_SIDE
    """The greatest width or height, in pixels."""
    max_frames: int = MAX_CHUNK_FRAMES
    max_frames_in_chunks: int = MAX_FRAMES
    max_tokens: int
    """The largest clip or chunk. It is lower where the GPUs' memory is estimated to hold less."""
    max_steps: int = MAX_STEPS
    max_prompt_characters: int = MAX_PROMPT_CHARACTERS
    max_upload_bytes: int


class Model(View):
    pool: str
    model: str
    revision: str | None
    replicas: int
    """The number of replicas that are ready."""
    guardrails: bool
    adapters: list[str]
    """The names that a request's `lora` can have."""
    modes: list[Mode]
    domains: list[str]
    """The names that a request's `domain_name` can have."""
    cameras: list[str] = []
    """The names that a view's `camera` can have."""
    policy: Policy | None = None
    """What the model was trained on, if it is a policy."""
    defaults: dict[str, Any]
    """The values of request fields that are left out. Controls and actions have their own."""
    image_defaults: dict[str, Any]
    """The same for a request whose `num_frames` is 1."""
    limits: ModelLimits


class Models(View):
    data: list[Model]
    """One for each pool that has had a worker."""


def describe(pool: str, card: ModelCard, replicas: int, max_upload_bytes: int) -> Model:
    """Describe a pool's model. It has the modes whose examples resolve, so this agrees with
    submission."""
    unlimited = card.model_copy(update={"capacity": None})

    def accepts(**fields: Any) -> bool:
        try:
            resolve(JobRequest(prompt="An example", **fields), unlimited)
        except InvalidRequest:
            return False
        return True

    modes = [mode for mode, fields in _EXAMPLES.items() if accepts(**fields)]
    action_modes: list[Mode] = ["forward_dynamics", "inverse_dynamics", "policy"]
    example: dict[str, Any] = {"action_mode": "inverse_dynamics", "input": _VIDEO}
    if rig := card.architecture.rig:
        modes.append("views")
    elif card.architecture.causal:
        action_modes = ["forward_dynamics"]
        example |= example_fields(card, num_frames=5)
    domains = [name for name in card.all_domains if accepts(**example | {"domain_name": name})]
    if domains:
        modes += action_modes
    tokens = largest_size(card.capacity).tokens if card.capacity else MAX_VIDEO_TOKENS
    return Model(
        pool=pool,
        model=card.name,
        revision=card.revision,
        replicas=replicas,
        guardrails=card.guardrails,
        adapters=[adapter.name for adapter in card.adapters],
        modes=modes,
        domains=domains,
        cameras=list(rig.cameras) if rig else [],
        policy=card.policy,
        defaults=_in_force(card, card.defaults),
        image_defaults=_in_force(card, card.image_defaults),
        limits=ModelLimits(
            max_tokens=min(tokens, MAX_VIDEO_TOKENS), max_upload_bytes=max_upload_bytes
        ),
    )


def _in_force(card: ModelCard, defaults: Defaults) -> dict[str, Any]:
    values = defaults.model_dump() | fixed_values(card) | {"speedup": card.speedup}
    return values | window_defaults(card)
