"""The published Cosmos 3 shapes, for `random:` models and for arithmetic before a download."""

from .architecture import Architecture, SchedulerConfig, TransformerConfig, VaeConfig
from .card import Defaults, ModelCard

DEFAULT_MODEL = "nvidia/Cosmos3-Nano"
EDGE_DEFAULTS = Defaults(size="480p", guidance_scale=5, flow_shift=3)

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
_SUPER = TransformerConfig(
    hidden_size=5120, intermediate_size=25600, num_hidden_layers=64, num_attention_heads=64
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
)
_TINY_VAE = _VAE.model_copy(update={"base_dim": 8, "decoder_base_dim": 8, "num_res_blocks": 1})

RANDOM_MODELS = {
    name: ModelCard(
        name=name,
        architecture=Architecture(transformer=transformer, vae=vae, scheduler=_SCHEDULER),
        defaults=defaults,
    )
    for name, transformer, vae, defaults in [
        ("random:nano", TransformerConfig(), _VAE, Defaults()),
        ("random:super", _SUPER, _VAE, Defaults()),
        ("random:edge", _EDGE, _VAE, EDGE_DEFAULTS),
        (
            "random:tiny",
            _TINY,
            _TINY_VAE,
            Defaults(size="64x64", num_frames=9, num_inference_steps=4),
        ),
    ]
}

PUBLISHED_MODELS = {
    name: RANDOM_MODELS[f"random:{name.rpartition('-')[2].lower()}"].model_copy(
        update={"name": name}
    )
    for name in (DEFAULT_MODEL, "nvidia/Cosmos3-Super", "nvidia/Cosmos3-Edge")
}
