"""The same step and decode from diffusers, which reads the checkpoint's files by itself.

It shares no loader, config parser or tokenizer code with reelq, so a tensor or setting that reelq
misreads shows up as a difference.
"""

import importlib
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from safetensors.torch import load_file
from torch import Tensor, nn

from ..bench.reference import call_arguments, use_schedule
from ..engine.devices import take_device
from ..spec.plan import GroupPlan
from .samples import StepSample, recipe_for

# The weights stay on the GPU if they leave this share of it free.
_SPARE_SHARE = 0.3


class Reference:
    """A block is moved and cast only while it runs, so a model of any size fits on one GPU."""

    def __init__(self, plan: GroupPlan, folder: Path) -> None:
        from transformers import AutoTokenizer

        diffusers: Any = importlib.import_module("diffusers")  # Its type stubs lack most methods.
        self._card, self._device = plan.card, take_device(plan)
        self._dtype = getattr(torch, plan.dtype)
        options = {"torch_dtype": self._dtype, "local_files_only": True}
        kind = diffusers.Cosmos3OmniTransformer
        if plan.card.architecture.fp8:
            transformer = _dequantized(kind, folder / "transformer", self._dtype)
        else:
            transformer = kind.from_pretrained(folder / "transformer", **options)
        vae = diffusers.AutoencoderKLWan.from_pretrained(folder / "vae", **options)
        tokenizer = AutoTokenizer.from_pretrained(folder / "text_tokenizer", local_files_only=True)
        del transformer.lm_head  # Generating video never uses it.
        self._pipeline = diffusers.Cosmos3OmniPipeline(
            transformer, tokenizer, vae, None, enable_safety_checker=False
        )
        self._pipeline.set_progress_bar_config(disable=True)

        size = sum(each.nbytes for each in transformer.parameters())
        if plan.capacity and size < (1 - _SPARE_SHARE) * plan.capacity.memory:
            nn.Module.to(transformer, self._device)
        for buffer in transformer.buffers():
            buffer.data = buffer.to(self._device)
        self._stored = {each: each.data for each in transformer.parameters()}
        for layer in transformer.layers:
            layer.register_forward_pre_hook(self._bring)
            layer.register_forward_hook(self._put_back)

    @torch.no_grad()
    def sample(self, noise: NDArray[Any], dtype: str) -> StepSample:
        """Compute in `dtype`. diffusers draws the step's noise itself, and decodes `noise`."""
        pipeline, recipe, self._dtype = (
            self._pipeline,
            recipe_for(self._card),
            getattr(torch, dtype),
        )
        for name, each in pipeline.transformer.named_parameters():
            if not name.startswith("layers."):
                kept = torch.float32 if name.startswith("time_embedder.") else self._dtype
                each.data = self._stored[each].to(self._device, kept)
        nn.Module.to(pipeline.vae, self._device, self._dtype)
        use_schedule(pipeline, self._card.architecture.scheduler.model_dump(), recipe)
        stepped = pipeline(
            recipe.prompt,
            negative_prompt=recipe.negative_prompt,
            use_system_prompt=False,
            add_resolution_template=False,
            add_duration_template=False,
            **call_arguments(recipe),
        ).video
        frames = (self._decode(torch.from_numpy(noise)).float() / 2 + 0.5) * 255
        return StepSample(
            noise, stepped.float().cpu().numpy().reshape(noise.shape), frames.round().cpu().numpy()
        )

    def _decode(self, latents: Tensor) -> Tensor:
        vae = self._pipeline.vae
        mean, std = torch.tensor([vae.config.latents_mean, vae.config.latents_std])[
            ..., None, None, None
        ]
        video: Tensor = vae.decode((latents * std + mean)[None].to(self._device, vae.dtype)).sample[
            0
        ]
        return video.movedim(0, -1)

    def _bring(self, layer: nn.Module, *_: object) -> None:
        for each in layer.parameters():
            each.data = self._stored[each].to(self._device).to(self._dtype)

    def _put_back(self, layer: nn.Module, *_: object) -> None:
        for each in layer.parameters():
            each.data = self._stored[each]


def _dequantized(kind: Any, folder: Path, dtype: torch.dtype) -> Any:
    """diffusers' own loader for an FP8 checkpoint needs ModelOpt, and unpickles its state."""
    from accelerate import init_empty_weights

    config = kind.load_config(folder)
    del config["quantization_config"]
    with init_empty_weights(include_buffers=False):
        transformer = kind.from_config(config)
    stored = {
        name: tensor
        for path in folder.glob("*.safetensors")
        for name, tensor in load_file(path).items()
    }
    state = {
        name: (stored[name].float() * stored.get(f"{name}_scale", 1)).to(
            torch.float32 if name.startswith("time_embedder.") else dtype
        )
        for name in transformer.state_dict()
    }
    transformer.load_state_dict(state, assign=True)
    return transformer.eval()
