"""Defines the miniature's shape and tokenizer, and writes its checkpoint in diffusers' layout."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from reelq.engine.checkpoint.names import all_sources
from reelq.engine.model.transformer import GenerationTower, TextTower, Tower
from reelq.engine.parallel.mesh import ALONE
from reelq.spec.actions import DOMAINS
from reelq.spec.architecture import SchedulerConfig, TransformerConfig

from .scenes import DOMAIN, FPS, FRAMES, SIZE, WORDS
from .vae import CHANNELS, diffusers

_START, _END, _VISION, _UNKNOWN = "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|unknown|>"
_TOKENS = (_START, _END, _VISION, _UNKNOWN, *WORDS)

TRANSFORMER = TransformerConfig(
    hidden_size=192,
    intermediate_size=384,
    num_hidden_layers=6,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=64,
    vocab_size=len(_TOKENS),
    latent_channel=CHANNELS,
    patch_latent_dim=4 * CHANNELS,
    # These make the rotary and time embeddings change fast enough to tell a few tokens apart, and
    # keep them independent of the frame rate.
    rope_theta=100,
    rope_axes_dim=(12, 10, 10),
    unified_3d_mrope_temporal_modality_margin=0,
    enable_fps_modulation=False,
    timestep_scale=0.01,
    action_gen=True,
    action_dim=DOMAINS[DOMAIN].width,
    num_embodiment_domains=DOMAINS[DOMAIN].id + 1,
)
SCHEDULER = SchedulerConfig(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3)
_DEFAULTS = {
    "size": f"{SIZE}x{SIZE}",
    "num_frames": FRAMES,
    "fps": FPS,
    "num_inference_steps": 20,
    "guidance_scale": 2,
    "flow_shift": SCHEDULER.flow_shift,
}
# NVIDIA's guidance for an edge control is too strong for the miniature, and distorts its shapes.
_TRANSFER_DEFAULTS = {
    "num_video_frames_per_chunk": FRAMES,
    "guidance_scale": 1,
    "control_guidance": 1,
}


def token_ids(words: Sequence[str]) -> list[int]:
    """Return the ids that the engine gets for these words, closing tokens included."""
    return [_TOKENS.index(token) for token in (_START, *words, _END, _VISION)]


def write(folder: Path, text: TextTower, generation: GenerationTower, vae: Any) -> None:
    """Write the trained towers and the VAE as a checkpoint, with the miniature's defaults."""
    transformer = diffusers.Cosmos3OmniTransformer(**TRANSFORMER.model_dump(mode="json"))
    tensors = {name: value for tower in (text, generation) for name, value in _tensors(tower)}
    transformer.load_state_dict(transformer.state_dict() | tensors)
    scheduler = SCHEDULER.model_dump(mode="json", exclude={"use_native_flow_schedule"})
    vae.register_to_config(_name_or_path="")
    diffusers.Cosmos3OmniPipeline(
        transformer.bfloat16(),
        _tokenizer(),
        vae.bfloat16(),
        diffusers.UniPCMultistepScheduler(**scheduler),
        enable_safety_checker=False,
    ).save_pretrained(folder)
    own = {
        "defaults": _DEFAULTS,
        "image_defaults": _DEFAULTS | {"num_frames": 1},
        "transfer_defaults": _TRANSFER_DEFAULTS,
        "vocabulary": WORDS,
    }
    (folder / "reelq.json").write_text(json.dumps(own, indent=2) + "\n")


def _tensors(tower: Tower) -> Iterator[tuple[str, Tensor]]:
    """Yield our parameters under the checkpoint's names. This is the inverse of loading."""
    for module, sources in all_sources(tower, ALONE):
        for name, slices in sources.items():
            parts = module.get_parameter(name).split([source.shape[0] for source in slices])
            yield from zip((source.name for source in slices), parts, strict=True)


def _tokenizer() -> Any:
    """Build a tokenizer that drops unknown words, so that any sentence around known ones works."""
    vocabulary = {token: index for index, token in enumerate(_TOKENS)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, _UNKNOWN))
    unknown = Regex(rf"\b(?!(?:{'|'.join(WORDS)})\b)\w+|\W")
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Lowercase(), normalizers.Replace(unknown, " ")]
    )
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens([_START, _END, _VISION])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token=_END,
        chat_template=_START + "{{ messages[-1].content }}",
    )
