"""The published Cosmos 3 shapes, for `random:` models and for arithmetic before a download."""

import re

from .architecture import Architecture, SchedulerConfig, SoundConfig, TransformerConfig, VaeConfig
from .card import IMAGE_DEFAULTS, Defaults, ModelCard, Policy

DEFAULT_MODEL = "nvidia/Cosmos3-Nano"
EDGE_DEFAULTS = {
    "defaults": Defaults(size="480p", num_frames=121, guidance_scale=5, flow_shift=3),
    "image_defaults": IMAGE_DEFAULTS.model_copy(update={"size": "640x640"}),
}
# These are the settings of NVIDIA's server for its DROID policies.
DROID_POLICY = Policy(
    domain_name="droid_lerobot",
    raw_action_dim=8,
    action_chunk_size=32,
    action_view_point="concat_view",
    size="480p",
    fps=15,
    num_inference_steps=4,
    guidance_scale=3,
    flow_shift=5,
    takes_state=True,
    view_description=(
        "The top row is from the wrist-mounted camera. The bottom row contains two horizontally "
        "concatenated third-person perspective views of the scene from opposite sides, with the "
        "robot visible."
    ),
)
EDGE_DROID_POLICY = DROID_POLICY.model_copy(update={"guidance_interval": (960.0, 1001.0)})

# These need another attention mask and other inputs. Their index spells the names without dashes.
_UNSUPPORTED = {
    "multi-camera": re.compile(r"cosmos-?3.*(transfer-?auto|sim-?auto|multiview)", re.IGNORECASE),
    "causal": re.compile(r"cosmos-?3.*sim-?(transfer|bimanual)|cosmosdreams", re.IGNORECASE),
}

_SCHEDULER = SchedulerConfig(
    prediction_type="flow_prediction",
    use_flow_sigmas=True,
    use_karras_sigmas=True,
    sigma_min=0.147,
    sigma_max=200,
)
_VAE = VaeConfig(
    is_residual=True,
    base_dim=160,
    decoder_base_dim=256,
    z_dim=48,
    in_channels=12,
    out_channels=12,
    patch_size=2,
    scale_factor_spatial=16,
    latents_mean=(0.0,) * 48,
    latents_std=(1.0,) * 48,
)
_NANO = TransformerConfig(sound_gen=True, sound_dim=64, action_gen=True, action_dim=64)
_SUPER = TransformerConfig(
    hidden_size=5120,
    intermediate_size=25600,
    num_hidden_layers=64,
    num_attention_heads=64,
    sound_gen=True,
    sound_dim=64,
    action_gen=True,
    action_dim=64,
)
_EDGE = TransformerConfig(
    hidden_size=2048,
    intermediate_size=9216,
    num_hidden_layers=28,
    num_attention_heads=16,
    hidden_act="relu2",
    rms_norm_eps=1e-5,
    rope_theta=1e8,
    vocab_size=131072,
    qk_norm_for_text=False,
    use_und_k_norm_for_gen=True,
    action_gen=True,
    action_dim=64,
)
_TINY = TransformerConfig(
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=8,
    num_key_value_heads=2,
    head_dim=16,
    rope_axes_dim=(4, 2, 2),
    vocab_size=1024,
    sound_gen=True,
    sound_dim=64,
    action_gen=True,
    action_dim=64,
)
_TINY_VAE = _VAE.model_copy(update={"base_dim": 8, "decoder_base_dim": 8, "num_res_blocks": 1})
_TINY_SOUND = SoundConfig(dec_dim=4, dec_c_mults=(1, 1, 2, 2, 4))
_TINY_DEFAULTS = {
    "defaults": Defaults(size="64x64", num_frames=9, num_inference_steps=4),
    "image_defaults": IMAGE_DEFAULTS.model_copy(update={"size": "64x64", "num_inference_steps": 4}),
}

RANDOM_MODELS = {
    name: ModelCard(
        name=name,
        architecture=Architecture(transformer=shape, vae=vae, scheduler=_SCHEDULER, sound=sound),
    ).model_copy(update=defaults)
    for name, shape, vae, sound, defaults in [
        ("random:nano", _NANO, _VAE, SoundConfig(), {}),
        ("random:super", _SUPER, _VAE, SoundConfig(), {}),
        ("random:edge", _EDGE, _VAE, None, EDGE_DEFAULTS),
        ("random:tiny", _TINY, _TINY_VAE, _TINY_SOUND, _TINY_DEFAULTS),
    ]
}
RANDOM_MODELS |= {
    f"{name}-policy": RANDOM_MODELS[name].model_copy(
        update={"name": f"{name}-policy", "policy": DROID_POLICY}
    )
    for name in ("random:nano", "random:tiny")
}

PUBLISHED_MODELS = {
    name: RANDOM_MODELS[f"random:{name.rpartition('-')[2].lower()}"].model_copy(
        update={"name": name}
    )
    for name in (DEFAULT_MODEL, "nvidia/Cosmos3-Super", "nvidia/Cosmos3-Edge")
}
PUBLISHED_MODELS |= {
    f"{name}-FP8": PUBLISHED_MODELS[name].in_fp8().model_copy(update={"name": f"{name}-FP8"})
    for name in (DEFAULT_MODEL, "nvidia/Cosmos3-Edge")
}


def why_unsupported(name: str) -> str | None:
    """Return the end of a sentence that refuses a model or pipeline class, if it is unsupported."""
    for kind, pattern in _UNSUPPORTED.items():
        if pattern.search(name):
            return (
                f"is one of NVIDIA's {kind} checkpoints, which reelq does not run; for transfer "
                "with one camera, use Cosmos3-Nano or Cosmos3-Super"
            )
    return None
