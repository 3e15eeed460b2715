"""diffusers' Cosmos 3 pipeline, with which the benchmarks and the doctor compare our engine."""

import importlib
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import torch
from numpy.typing import NDArray
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor, nn

from ..engine.checkpoint.names import ACTION_EMBEDDING
from ..engine.checkpoint.weights import TensorSlice, open_transformer, open_weights
from ..engine.text.cache import TokenIds
from ..spec.actions import ViewPoint
from ..spec.architecture import DistilledConfig
from ..spec.card import ModelCard
from ..spec.errors import CannotServe
from ..spec.recipe import Recipe

# The pipeline keeps this part of the transformer in float32, whatever the type of the rest.
_FLOAT32_PREFIX = "time_embedder."


class _Stop(Exception):
    """Leaves the pipeline's loop early."""


class _UnusedTokenizer:
    """The pipeline requires a tokenizer, though it is given our token ids and encodes no text."""

    eos_token_id = 0

    def convert_tokens_to_ids(self, token: str) -> int:
        return 0


class DiffusersReference:
    """diffusers' unmodified pipeline for one model."""

    def __init__(
        self, card: ModelCard, transformer: Any, tokenizer: Any, vae: Any, device: torch.device
    ) -> None:
        self.device = device
        self._architecture = card.architecture
        self.pipeline: Any = _diffusers().Cosmos3OmniPipeline(
            transformer, tokenizer, vae, None, enable_safety_checker=False
        )
        self.pipeline.set_progress_bar_config(disable=True)

    @classmethod
    def from_engine_weights(
        cls, card: ModelCard, folder: Path | None, dtype: torch.dtype, device: torch.device
    ) -> Self:
        """Load the weights onto the device with our own reader, which also has random models.

        The pipeline gets no tokenizer, so its prompts must come as token ids.
        """
        from accelerate import init_empty_weights

        model = card.architecture
        if isinstance(model.scheduler, DistilledConfig):
            raise CannotServe(
                "This pipeline of diffusers runs no distilled model; add --no-reference"
            )
        diffusers = _diffusers()
        stored = open_transformer(card, folder)
        has_actions = model.transformer.action_gen and ACTION_EMBEDDING in stored
        config = model.transformer.model_copy(
            update={"sound_gen": False, "action_gen": has_actions}
        )
        with init_empty_weights(include_buffers=False):
            transformer = diffusers.Cosmos3OmniTransformer(**config.model_dump())
            vae = diffusers.AutoencoderKLWan(**model.vae.model_dump(mode="json"))
        del transformer.lm_head  # Generating video never uses it.
        for module, weights in ((transformer, stored), (vae, open_weights(folder, "vae"))):
            state = {}
            for name, empty in module.state_dict().items():
                weight = weights.read(TensorSlice(name, tuple(empty.shape)), device)
                state[name] = weight.to(device, _dtype_of(name, dtype))
            module.load_state_dict(state, assign=True)
            nn.Module.to(module, device).eval().requires_grad_(False)
        return cls(card, transformer, _UnusedTokenizer(), vae, device)

    @classmethod
    def from_files(
        cls, card: ModelCard, folder: Path, dtype: torch.dtype, device: torch.device
    ) -> Self:
        """Have diffusers read the checkpoint into host memory. Run it inside `computing_in`.

        This shares no loader, config parser or tokenizer code with reelq, so a tensor or setting
        that reelq misreads shows up as a difference.
        """
        from transformers import AutoTokenizer

        diffusers = _diffusers()
        options = {"torch_dtype": dtype, "local_files_only": True}
        if card.architecture.fp8:
            transformer = _load_dequantized(folder / "transformer", dtype)
        else:
            transformer = diffusers.Cosmos3OmniTransformer.from_pretrained(
                folder / "transformer", **options
            )
        vae = diffusers.AutoencoderKLWan.from_pretrained(folder / "vae", **options)
        tokenizer = AutoTokenizer.from_pretrained(folder / "text_tokenizer", local_files_only=True)
        del transformer.lm_head  # Generating video never uses it.
        for buffer in transformer.buffers():
            buffer.data = buffer.to(device)
        return cls(card, transformer, tokenizer, vae, device)

    @contextmanager
    def computing_in(self, dtype: torch.dtype) -> Iterator[None]:
        """Compute on the device in `dtype`, wherever and in whichever type the weights are kept.

        A block is moved and cast only while it runs, so a model of any size fits on one GPU.
        """
        transformer, vae = self.pipeline.transformer, self.pipeline.vae
        kept = {parameter: parameter.data for parameter in transformer.parameters()}
        vae_dtype = vae.dtype

        def load(module: nn.Module, *_: object) -> None:
            for parameter in module.parameters():
                parameter.data = kept[parameter].to(self.device).to(dtype)

        def restore(module: nn.Module, *_: object) -> None:
            for parameter in module.parameters():
                parameter.data = kept[parameter]

        hooks = []
        try:
            for layer in transformer.layers:
                hooks.append(layer.register_forward_pre_hook(load))
                hooks.append(layer.register_forward_hook(restore))
            for name, parameter in transformer.named_parameters():
                if not name.startswith("layers."):
                    parameter.data = kept[parameter].to(self.device, _dtype_of(name, dtype))
            nn.Module.to(vae, self.device, dtype)
            yield
        finally:
            for hook in hooks:
                hook.remove()
            restore(transformer)
            nn.Module.to(vae, vae_dtype)

    def generate(self, recipe: Recipe, **arguments: Any) -> Tensor:
        """Run all of a recipe's steps, and return the video's latents.

        `arguments` go to the pipeline, in addition to `call_arguments` or in their place.
        """
        use_schedule(self.pipeline, self._architecture.scheduler.model_dump(), recipe)
        arguments = call_arguments(recipe) | arguments
        latents: Tensor = self.pipeline(recipe.prompt, **arguments).video[0]
        return latents

    def denoise(self, recipe: Recipe, prompts: list[TokenIds], stop: Callable[[], bool]) -> Tensor:
        """Take steps until `stop()` is true, and return the latents after the first."""
        self._use_token_ids(prompts)
        # The pipeline encodes a black clip only to learn the latents' shape. Skip that.
        shape = self._architecture.latent_shape(recipe.width, recipe.height, recipe.num_frames)
        blank = torch.zeros(1, self._architecture.vae.z_dim, *shape, device=self.device)
        self.pipeline._encode_video = lambda _: blank
        after_steps: list[Tensor] = []

        def after_step(
            pipeline: Any, index: int, timestep: Tensor, tensors: dict[str, Tensor]
        ) -> object:
            after_steps.append(tensors["latents"][0])
            if stop():
                raise _Stop
            return {}

        with suppress(_Stop):
            self.generate(recipe, callback_on_step_end=after_step)
        return after_steps[0]

    def act(
        self, recipe: Recipe, prompts: list[TokenIds], tier: str, frames: NDArray[Any]
    ) -> Tensor:
        """Run one chunk with actions from the input's frames, and return the video's latents."""
        self._use_token_ids(prompts)
        return self.generate(recipe, **action_arguments(recipe, tier, frames))

    def transfer(
        self,
        recipe: Recipe,
        prompts: list[TokenIds],
        controls: dict[str, NDArray[Any]],
        stop: Callable[[], bool],
    ) -> Tensor:
        """Do what `denoise` does, for the first chunk of a recipe with controls."""
        use_schedule(self.pipeline, self._architecture.scheduler.model_dump(), recipe)
        # The pipeline adds the two closing tokens itself.
        texts = iter((prompts[0], prompts[-1]))
        modular = transfer_pipeline(self.pipeline)
        modular.text_tokenizer = SimpleNamespace(
            apply_chat_template=lambda *_, **__: SimpleNamespace(input_ids=next(texts)[:-2]),
            eos_token_id=prompts[0][-2],
            convert_tokens_to_ids=lambda _: prompts[0][-1],
        )
        after_steps: list[Tensor] = []
        step = modular.scheduler.step

        def watched_step(*arguments: Any, **options: Any) -> object:
            result = step(*arguments, **options)
            after_steps.append(result[0][0, 0])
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
        return after_steps[0]

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        """Return `[3, frames, height, width]` floats in [-1, 1], still on the device."""
        vae, latents = self.pipeline.vae, latents.to(self.device)
        mean, std = latents.new_tensor([vae.config.latents_mean, vae.config.latents_std])
        raw = latents * std[:, None, None, None] + mean[:, None, None, None]
        video: Tensor = vae.decode(raw[None].to(vae.dtype)).sample[0]
        return video

    def decode_to_pixels(self, latents: Tensor) -> Tensor:
        """Return `[frames, height, width, 3]` floats on the host, in whole levels of 255."""
        video = self.decode(latents).movedim(0, -1).float().cpu()
        return ((video / 2 + 0.5) * 255).round()

    def _use_token_ids(self, prompts: list[TokenIds]) -> None:
        self.pipeline.tokenize_prompt = lambda *_, **__: (list(prompts[0]), list(prompts[-1]))


def _diffusers() -> Any:
    """Import diffusers without its types, which lack most methods."""
    return importlib.import_module("diffusers")


def _dtype_of(parameter_name: str, dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if parameter_name.startswith(_FLOAT32_PREFIX) else dtype


def _load_dequantized(folder: Path, dtype: torch.dtype) -> Any:
    """Load an FP8 transformer in `dtype`. diffusers' own loader needs ModelOpt, and unpickles."""
    from accelerate import init_empty_weights

    model_class = _diffusers().Cosmos3OmniTransformer
    config = model_class.load_config(folder)
    del config["quantization_config"]
    with init_empty_weights(include_buffers=False):
        transformer = model_class.from_config(config)
    stored: dict[str, Tensor] = {}
    for path in folder.glob("*.safetensors"):
        stored |= load_file(path)
    state = {}
    for name in transformer.state_dict():
        weight = stored[name].float() * stored.get(f"{name}_scale", 1)
        state[name] = weight.to(_dtype_of(name, dtype))
    transformer.load_state_dict(state, assign=True)
    return transformer.eval()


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
    """Return the pipeline's arguments for a recipe, apart from the text."""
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
    """Build diffusers' modular pipeline from a plain one, since only that has transfer."""
    modular = _diffusers().Cosmos3OmniBlocks().init_pipeline()
    for name in ("transformer", "vae", "scheduler", "text_tokenizer"):
        setattr(modular, name, getattr(pipeline, name))
    modular.disable_safety_checker()
    modular.set_progress_bar_config(disable=True)
    return modular


def transfer_arguments(recipe: Recipe, controls: dict[str, NDArray[Any]]) -> dict[str, Any]:
    """Return the modular pipeline's arguments. It applies no templates, so it gets our final text.

    It multiplies control guidance by text guidance, so it gets ours divided by that. One value fits
    only if the text is guided at every step at which the controls are.
    """
    assert recipe.transfer
    timestep = (recipe.transfer.guidance_interval or recipe.guidance_interval or (0,))[0]
    controlled, free = recipe.control_weights(timestep)
    return call_arguments(recipe) | {
        "prompt": recipe.prompt,
        "negative_prompt": recipe.negative_prompt,
        "use_system_prompt": recipe.system_prompt is not None,
        "control_videos": {
            hint: [Image.fromarray(frame) for frame in frames] for hint, frames in controls.items()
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
    """Return the arguments that replace some of `call_arguments` for a recipe with actions."""
    assert recipe.actions
    given = recipe.actions.given
    condition = _diffusers().CosmosActionCondition(
        recipe.actions.mode,
        recipe.chunk_shape[2] - 1,
        recipe.actions.domain_name,
        int(tier.removesuffix("p")),
        raw_actions=torch.tensor(given) if given else None,
        video=[Image.fromarray(frame) for frame in frames],
        view_point=view_point,
    )
    return {"action": condition, "width": None, "height": None, "num_frames": None}
