"""Small seeded Cosmos 3 checkpoints, written by diffusers itself."""

import functools
import json
import shutil
import tempfile
from pathlib import Path

import torch

_BASE = dict(
    hidden_size=64,
    intermediate_size=96,
    num_hidden_layers=3,
    num_attention_heads=8,
    num_key_value_heads=4,
    head_dim=8,
    vocab_size=272,
    latent_channel=8,
    patch_latent_dim=32,
    rope_scaling={"mrope_section": [2, 1, 1]},
)
TRANSFORMERS = {
    # This one has sound, and actions as wide as the widest domain's.
    "nano": _BASE | dict(sound_gen=True, sound_dim=4, action_gen=True, action_dim=64),
    # In this one, the query width differs from the hidden size.
    "super": _BASE
    | dict(hidden_size=48, head_dim=16, num_key_value_heads=2)
    | dict(rope_scaling={"mrope_section": [4, 2, 2]}),
    "edge": _BASE
    | dict(hidden_act="relu2", rms_norm_eps=1e-5, rope_theta=1e8)
    | dict(qk_norm_for_text=False, use_und_k_norm_for_gen=True),
    # This is no published model. It changes every remaining value that a config can set.
    "unusual": _BASE
    | dict(attention_bias=True, base_fps=16, timestep_scale=0.01, rms_norm_eps=1e-2)
    | dict(unified_3d_mrope_reset_spatial_ids=False, unified_3d_mrope_temporal_modality_margin=7)
    | dict(sound_gen=True, sound_dim=4, sound_latent_fps=20)
    | dict(latent_patch_size=1, patch_latent_dim=8, rope_axes_dim=[3, 0, 1]),
    "fixed_rate": _BASE | dict(enable_fps_modulation=False),
}
KARRAS = dict(
    prediction_type="flow_prediction",
    use_flow_sigmas=True,
    use_karras_sigmas=True,
    sigma_min=0.147,
    sigma_max=200.0,
)
_CHAT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory(prefix="reelq-checkpoints-")


@functools.cache
def checkpoint(name):
    """The folder of a checkpoint, which is made once in a test run. Use `copy_of` to change one."""
    import diffusers

    torch.manual_seed(sorted(TRANSFORMERS).index(name))
    transformer = diffusers.Cosmos3OmniTransformer(**TRANSFORMERS[name])
    vae = diffusers.AutoencoderKLWan(
        base_dim=4,
        decoder_base_dim=6,
        z_dim=8,
        num_res_blocks=2 if name == "nano" else 1,
        is_residual=True,
        in_channels=12,
        out_channels=12,
        patch_size=2,
        scale_factor_spatial=16,
        latents_mean=torch.randn(8).tolist(),
        latents_std=(0.5 + torch.rand(8)).tolist(),
    )
    sound = _sound_tokenizer() if transformer.config.sound_gen else None
    with torch.no_grad():  # Norms start as ones, which would hide a skipped or swapped one.
        for module in filter(None, (transformer, vae, sound)):
            for key, parameter in module.named_parameters():
                if any(kind in key for kind in ("norm", "modality", "snake", "weight_g")):
                    parameter += 0.3 * torch.randn_like(parameter)
    scheduler = diffusers.UniPCMultistepScheduler(**KARRAS)
    pipeline = diffusers.Cosmos3OmniPipeline(
        transformer, _tokenizer(), vae, scheduler, sound, enable_safety_checker=False
    )
    folder = Path(_scratch().name, name)
    pipeline.save_pretrained(folder, max_shard_size="200KB" if name == "nano" else "1GB")
    return folder


@functools.cache
def distilled():
    """Super's weights, under the sampler of the four-step releases."""
    folder = copy_of("super", Path(_scratch().name, "distilled"))
    scheduler = {
        "_class_name": "FlowMatchEulerDiscreteScheduler",
        "stochastic_sampling": True,
        "fixed_step_sampler_config": {"sample_type": "sde", "t_list": [1, 0.9375, 5 / 6, 0.625]},
    }
    (folder / "scheduler/scheduler_config.json").write_text(json.dumps(scheduler))
    return folder


@functools.cache
def pipeline(name):
    import diffusers

    loaded = diffusers.Cosmos3OmniPipeline.from_pretrained(checkpoint(name))
    loaded.set_progress_bar_config(disable=True)
    return loaded


def copy_of(name, parent):
    return Path(shutil.copytree(checkpoint(name), parent / name))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def _sound_tokenizer():
    import diffusers

    return diffusers.Cosmos3AVAEAudioTokenizer(
        vocoder_input_dim=4, dec_dim=4, dec_c_mults=(1, 1, 2, 2, 3), encoder_enabled=False
    )


def _tokenizer():
    """One token for each byte, so that any change to the text changes the video."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>", "<|vision_start|>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=_CHAT
    )
