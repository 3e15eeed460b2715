"""Floating-point operations that a generation takes, by stage."""

from itertools import pairwise
from typing import NamedTuple

from .architecture import Architecture
from .card import ModelCard
from .chunks import rounded_up
from .recipe import Recipe
from .window import Window

# Only a worker has the tokenizer, so text is counted roughly, in whole blocks of about this size.
_CHARACTERS_A_BLOCK, _TOKENS_A_BLOCK = 512, 128
ENCODER_SHARE = 0.5
"""Encoding a control takes about this share of the time that decoding as many frames does."""


class _Shares(NamedTuple):
    """What an approximation leaves of the time of linear layers and attention, and of passes."""

    linear: float = 1
    attention: float = 1
    passes: float = 1


# These are from docs/performance/engine.md. What `sparse` saves depends on the weights, and may be
# nothing, so it counts as exact.
_USUAL_SHARES = {
    "fp8": _Shares(linear=0.67),
    "fp8_attention": _Shares(attention=0.88),
    "guidance_cache": _Shares(passes=0.85),
    "cache": _Shares(passes=18 / 35),
}


def flops(recipe: Recipe, card: ModelCard) -> float:
    """Estimate the work of a whole job, less what its approximations usually save.

    The guidance intervals are ignored.
    """
    model, text = card.architecture, text_tokens_of(recipe)
    steps = recipe.num_inference_steps * step_flops(model, recipe, text)
    return recipe.num_chunks * steps * _share_left(model, recipe, text) + codec_flops(model, recipe)


def codec_flops(model: Architecture, recipe: Recipe) -> float:
    """Return the VAE's work in a whole job. Encoding counts only in a causal one, where it is
    large."""
    encoded = recipe.controls_a_camera if recipe.is_causal else 0
    return job_decode_flops(model, recipe) * (1 + ENCODER_SHARE * encoded)


def job_decode_flops(model: Architecture, recipe: Recipe) -> float:
    """Return the work of decoding all of a job's chunks."""
    if "video" not in recipe.decoded_streams:
        return 0
    if recipe.is_causal:  # Its chunks continue one decode.
        return recipe.cameras * decode_flops(model, *recipe.shape)
    return recipe.cameras * recipe.num_chunks * decode_flops(model, *recipe.chunk_shape)


def step_flops(model: Architecture, recipe: Recipe, text_tokens: int = 0) -> float:
    """Return the work of all branches in one exact step."""
    tokens, branches = _chunk_tokens(model, recipe), 2 if recipe.guided else 1
    if recipe.views:
        return recipe.cameras * _camera_step_flops(model, recipe, text_tokens)
    if recipe.is_causal:
        stored = Window.of(model, recipe).mean_tokens
        return pass_flops(model, tokens, text_tokens + stored) * passes_a_step(model, recipe)
    alone = pass_flops(model, tokens, text_tokens)
    if not recipe.transfer:
        return branches * alone
    # Each control attends together with the video, which passes the linear layers only once.
    count, config = len(recipe.controls), model.transformer
    repeated = 2 * config.num_hidden_layers * tokens * config.block_parameters()
    controlled = count * pass_flops(model, 2 * tokens, text_tokens) - (count - 1) * repeated
    return branches * controlled + (alone if recipe.transfer.guidance != 1 else 0)


def _camera_step_flops(model: Architecture, recipe: Recipe, text_tokens: int) -> float:
    """Return one camera's share of a step."""
    tokens = _chunk_tokens(model, recipe)
    across = attention_flops(model, tokens, cross_view_tokens(model, recipe))
    if recipe.is_causal:
        seen = text_tokens + Window.of(model, recipe).mean_tokens
        # The control passes once. The video sees it too, and passes once more to be stored.
        video = pass_flops(model, tokens, seen + tokens) + across
        return video + (video + pass_flops(model, tokens, seen)) / recipe.num_inference_steps
    assert recipe.transfer
    controlled = pass_flops(model, 2 * tokens, text_tokens) + across
    free = pass_flops(model, tokens, text_tokens) + across if recipe.transfer.guidance != 1 else 0
    return (2 if recipe.guided else 1) * controlled + free


def cross_view_tokens(model: Architecture, recipe: Recipe) -> float:
    """Count the other cameras' tokens that a video token sees, on average over the clip."""
    frames = model.latent_shape(0, 0, rounded_up(model, recipe.num_frames))[0]
    most = model.cross_view_frames(recipe.fps)
    seen = sum(min(frame + 1, most) for frame in range(frames)) / frames
    return (recipe.cameras - 1) * seen * model.video_tokens(recipe.width, recipe.height, 1)


def passes_a_step(model: Architecture, recipe: Recipe) -> float:
    """Return how often a branch passes the transformer for each step, counting storing passes."""
    storing = Window.of(model, recipe).storing_passes if recipe.is_causal else 0
    return 1 + storing / recipe.num_inference_steps


def text_tokens_of(recipe: Recipe) -> int:
    """Estimate the tokens of text that a branch attends to, as a mean over the branches."""
    prompt = max(recipe.prompts, key=len)
    texts = [prompt, recipe.negative_prompt] if recipe.guided else [prompt]
    characters = sum(map(len, texts)) // len(texts)
    return characters // _CHARACTERS_A_BLOCK * _TOKENS_A_BLOCK


def _chunk_tokens(model: Architecture, recipe: Recipe) -> int:
    """Count the tokens of one chunk's video, actions and sound."""
    tokens = model.video_tokens(*recipe.chunk_shape)
    if recipe.actions:
        tokens += recipe.chunk_shape[2] - 1
    if model.sound:
        seconds = recipe.sound_samples / model.sound.sampling_rate
        tokens += round(seconds * model.transformer.sound_latent_fps)
    return tokens


def _share_left(model: Architecture, recipe: Recipe, text_tokens: int) -> float:
    """Return the share of the exact steps' time that the approximations usually leave."""
    tokens = _chunk_tokens(model, recipe)
    if recipe.is_causal:
        text_tokens += Window.of(model, recipe).mean_tokens
    elif recipe.transfer:
        tokens *= 2
    config = model.transformer
    linear = 2 * config.num_hidden_layers * tokens * config.block_parameters()
    linear_share = linear / pass_flops(model, tokens, text_tokens)
    in_linears, in_attention, in_all = linear_share, 1 - linear_share, 1.0
    unused = {"fp8_attention"} if recipe.views else set()
    for name in (recipe.speedups - unused) & _USUAL_SHARES.keys():
        shares = _USUAL_SHARES[name]
        in_linears *= shares.linear
        in_attention *= shares.attention
        in_all *= shares.passes
    return (in_linears + in_attention) * in_all


def pass_flops(model: Architecture, tokens: int, text_tokens: int = 0) -> float:
    """Return the work of one guidance branch in one pass through the generation tower."""
    config = model.transformer
    linear = 2 * config.num_hidden_layers * tokens * config.block_parameters()
    return float(linear + attention_flops(model, tokens, tokens + text_tokens))


def attention_flops(model: Architecture, queries: int, keys: float) -> float:
    """Return the work of attending from these queries to these keys, in all layers."""
    config = model.transformer
    return (
        4 * config.num_hidden_layers * queries * keys * config.num_attention_heads * config.head_dim
    )


def decode_flops(model: Architecture, width: int, height: int, num_frames: int) -> float:
    """Return the work of the VAE decoder's 3x3 convolutions, which is nearly all that it does."""
    frames, rows, columns = model.latent_shape(width, height, num_frames)
    widths, doubles = model.vae.decoder_widths, model.vae.temperal_downsample[::-1]
    pixels = rows * columns
    products = frames * pixels * 4 * 27 * widths[0] ** 2
    for level, (entering, leaving) in enumerate(pairwise(widths)):
        convolutions = entering + (2 * model.vae.num_res_blocks + 1) * leaving
        products += frames * pixels * 27 * leaving * convolutions
        if level < len(doubles):
            pixels *= 4
            if doubles[level]:
                frames = 2 * frames - 1
            products += frames * pixels * 9 * leaving**2
    return 2.0 * products
