"""diffusers' Cosmos 3 pipeline, the reference that ours is compared with."""

import importlib
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from ..engine.checkpoint.names import ACTION_EMBEDDING
from ..engine.checkpoint.weights import TensorSlice, open_transformer, open_weights
from ..engine.text.cache import TokenIds
from ..spec.actions import ViewPoint
from ..spec.architecture import DistilledConfig
from ..spec.card import ModelCard
from ..spec.errors import CannotServe
from ..spec.recipe import Recipe


class _Stop(Exception):
    """Leaves the pipeline's loop early."""


class _UnusedTokenizer:
    """The pipeline requires a tokenizer, though it is given our token ids and encodes no text."""

    eos_token_id = 0

    def convert_tokens_to_ids(self, token: str) -> int:
        return 0


class Reference:
    """diffusers' unmodified pipeline, loaded with the same weights as our engine."""

    def __init__(
        self, card: ModelCard, folder: Path | None, dtype: torch.dtype, device: torch.device
    ) -> None:
        from accelerate import init_empty_weights

        model = card.architecture
        if isinstance(model.scheduler, DistilledConfig):
            raise CannotServe(
                "This pipeline of diffusers runs no distilled model; add --no-reference"
            )

        diffusers: Any = importlib.import_module("diffusers")  # Its type stubs lack most methods.

        stored = open_transformer(card, folder)
        acts = model.transformer.action_gen and ACTION_EMBEDDING in stored
        silent = model.transformer.model_copy(update={"sound_gen": False, "action_gen": acts})
        with init_empty_weights(include_buffers=False):
            transformer = diffusers.Cosmos3OmniTransformer(**silent.model_dump())
            vae = diffusers.AutoencoderKLWan(**model.vae.model_dump(mode="json"))
        del transformer.lm_head  # Generating video never uses it.
        for module, weights in ((transformer, stored), (vae, open_weights(folder, "vae"))):
            state = {}
            for name, empty in module.state_dict().items():
                kept = torch.float32 if name.startswith("time_embedder") else dtype
                state[name] = weights.read(TensorSlice(name, tuple(empty.shape)), device).to(
                    device, kept
                )
            module.load_state_dict(state, assign=True)
            nn.Module.to(module, device).eval().requires_grad_(False)
        self._model, self.device = model, device
        self.pipeline: Any = diffusers.Cosmos3OmniPipeline(
            transformer, _UnusedTokenizer(), vae, None, enable_safety_checker=False
        )
        self.pipeline.set_progress_bar_config(disable=True)

    def denoise(self, recipe: Recipe, prompts: list[TokenIds], stop: Callable[[], bool]) -> Tensor:
        """Take steps until `stop()` is true. Returns the latents after the first step."""
        self.pipeline.tokenize_prompt = lambda *_, **__: (list(prompts[0]), list(prompts[-1]))
        # The pipeline encodes a black clip only to learn the latents' shape. Skip that.
        shape = self._model.latent_shape(recipe.width, recipe.height, recipe.num_frames)
        blank = torch.zeros(1, self._model.vae.z_dim, *shape, device=self.device)
        self.pipeline._encode_video = lambda _: blank
        use_schedule(self.pipeline, self._model.scheduler.model_dump(), recipe)

        seen: list[Tensor] = []

        def after_step(*arguments: Any) -> object:
            seen.append(arguments[-1]["latents"][0])
            if stop():
                raise _Stop
            return {}

        with suppress(_Stop):
            self.pipeline(recipe.prompt, callback_on_step_end=after_step, **call_arguments(recipe))
        return seen[0]

    def act(
        self, recipe: Recipe, prompts: list[TokenIds], tier: str, frames: NDArray[Any]
    ) -> Tensor:
        """Run one chunk with actions, from the input's frames. Returns the video's latents."""
        self.pipeline.tokenize_prompt = lambda *_, **__: (list(prompts[0]), list(prompts[-1]))
        use_schedule(self.pipeline, self._model.scheduler.model_dump(), recipe)
        arguments = call_arguments(recipe) | action_arguments(recipe, tier, frames)
        latents: Tensor = self.pipeline(recipe.prompt, **arguments).video[0]
        return latents

    def transfer(
        self,
        recipe: Recipe,
        prompts: list[TokenIds],
        controls: dict[str, NDArray[Any]],
        stop: Callable[[], bool],
    ) -> Tensor:
        """Like `denoise`, for the first chunk of a recipe with controls."""
        use_schedule(self.pipeline, self._model.scheduler.model_dump(), recipe)
        # The pipeline adds the two closing tokens itself.
        texts = iter((prompts[0], prompts[-1]))
        modular = transfer_pipeline(self.pipeline)
        modular.text_tokenizer = SimpleNamespace(
            apply_chat_template=lambda *_, **__: SimpleNamespace(input_ids=next(texts)[:-2]),
            eos_token_id=prompts[0][-2],
            convert_tokens_to_ids=lambda _: prompts[0][-1],
        )
        seen: list[Tensor] = []
        step = modular.scheduler.step

        def watched_step(*arguments: Any, **options: Any) -> object:
            result = step(*arguments, **options)
            seen.append(result[0][0, 0])
            if stop():
                raise _Stop
            return result

        modular.scheduler.step = watched_step
        # diffusers logs every exception that leaves one of its blocks.
        logging.disable(logging.ERROR)
        try:
            with suppress(_Stop):
                modular(**transfer_arguments(recipe, controls))
        finally:
            logging.disable(logging.NOTSET)
        return seen[0]

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        """Returns `[3, frames, height, width]` floats in [-1, 1], still on the device."""
        vae, latents = self.pipeline.vae, latents.to(self.device)
        mean, std = latents.new_tensor([vae.config.latents_mean, vae.config.latents_std])
        raw = latents * std[:, None, None, None] + mean[:, None, None, None]
        video: Tensor = vae.decode(raw[None].to(vae.dtype)).sample[0]
        return video

    @contextmanager
    def in_float32(self) -> Iterator[None]:
        """Compute in float32 on the same weights, casting one block at a time to save memory."""
        transformer, vae = self.pipeline.transformer, self.pipeline.vae
        dtype = vae.dtype
        outer = [m for n, m in transformer.named_children() if n not in _KEPT_AS_THEY_ARE]

        def cast(modules: list[nn.Module], to: torch.dtype) -> None:
            for module in modules:
                nn.Module.to(module, to)

        def cast_outside_blocks(to: torch.dtype) -> None:
            cast([*outer, vae], to)
            # The pipeline gives its inputs the type of the transformer's first parameter.
            for parameter in transformer.parameters(recurse=False):
                parameter.data = parameter.data.to(to)

        hooks = []
        for layer in transformer.layers:
            hooks.append(layer.register_forward_pre_hook(lambda m, _: cast([m], torch.float32)))
            hooks.append(layer.register_forward_hook(lambda m, *_: cast([m], dtype)))
        cast_outside_blocks(torch.float32)
        try:
            yield
        finally:
            cast_outside_blocks(dtype)
            for hook in hooks:
                hook.remove()


_KEPT_AS_THEY_ARE = ("layers", "time_embedder", "rotary_emb")


def use_schedule(pipeline: Any, config: dict[str, Any], recipe: Recipe) -> None:
    """Give a pipeline the scheduler for a recipe, from the checkpoint's scheduler `config`."""
    from diffusers import UniPCMultistepScheduler

    if recipe.schedule == "shifted":
        shifted = {"use_karras_sigmas": False, "flow_shift": recipe.flow_shift}
        config = config | shifted | {"use_native_flow_schedule": True}
    config = dict(config)
    pipeline.register_to_config(use_native_flow_schedule=config.pop("use_native_flow_schedule"))
    pipeline.scheduler = UniPCMultistepScheduler.from_config(config)


def call_arguments(recipe: Recipe) -> dict[str, Any]:
    """The pipeline's arguments for a recipe, apart from the text."""
    return {
        "width": recipe.width,
        "height": recipe.height,
        "num_frames": recipe.num_frames,
        "fps": recipe.fps,
        "num_inference_steps": recipe.num_inference_steps,
        "guidance_scale": recipe.guidance_scale if recipe.guided else 1.0,
        "generator": torch.Generator().manual_seed(recipe.seed),
        "output_type": "latent",
    }


def transfer_pipeline(pipeline: Any) -> Any:
    """diffusers has transfer only in its modular pipeline, which this builds from a plain one."""
    diffusers: Any = importlib.import_module("diffusers")
    modular = diffusers.Cosmos3OmniBlocks().init_pipeline()
    for name in ("transformer", "vae", "scheduler", "text_tokenizer"):
        setattr(modular, name, getattr(pipeline, name))
    modular.disable_safety_checker()
    modular.set_progress_bar_config(disable=True)
    return modular


def transfer_arguments(recipe: Recipe, controls: dict[str, NDArray[Any]]) -> dict[str, Any]:
    """The modular pipeline's arguments. It applies no templates, so it gets our final text.

    It multiplies control guidance by text guidance, so it gets ours divided by that. One value
    fits only if the text is guided at every step at which the controls are.
    """
    assert recipe.transfer
    timestep = (recipe.transfer.guidance_interval or recipe.guidance_interval or (0,))[0]
    controlled, free = recipe.control_weights(timestep)
    return call_arguments(recipe) | {
        "prompt": recipe.prompt,
        "negative_prompt": recipe.negative_prompt,
        "use_system_prompt": recipe.system_prompt is not None,
        "control_videos": {
            hint: [*map(Image.fromarray, frames)] for hint, frames in controls.items()
        },
        "guidance_interval": recipe.guidance_interval,
        "control_guidance": controlled / (controlled + free),
        "control_guidance_interval": recipe.transfer.guidance_interval,
        "num_video_frames_per_chunk": recipe.chunk_frames,
        "num_conditional_frames": recipe.chunk_overlap,
        "num_first_chunk_conditional_frames": recipe.input_frames,
        "output_type": "pil",
    }


def action_arguments(
    recipe: Recipe, tier: str, frames: NDArray[Any], view_point: ViewPoint = "ego_view"
) -> dict[str, Any]:
    """What replaces some of `call_arguments` for a recipe with actions."""
    diffusers: Any = importlib.import_module("diffusers")
    assert recipe.actions
    condition = diffusers.CosmosActionCondition(
        recipe.actions.mode,
        recipe.chunk_shape[2] - 1,
        recipe.actions.domain_name,
        int(tier.removesuffix("p")),
        raw_actions=recipe.actions.given and torch.tensor(recipe.actions.given),
        video=[Image.fromarray(frame) for frame in frames],
        view_point=view_point,
    )
    return {"action": condition, "width": None, "height": None, "num_frames": None}
