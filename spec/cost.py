"""Floating-point operations that a generation takes, by stage."""

from itertools import pairwise

from .architecture import Architecture
from .card import ModelCard
from .recipe import Recipe


def flops(recipe: Recipe, card: ModelCard) -> float:
    """The work of the whole job, apart from encoding. The guidance intervals are ignored."""
    model, decodes = card.architecture, "video" in recipe.decoded_streams
    decoding = decode_flops(model, *recipe.chunk_shape) if decodes else 0
    return recipe.num_chunks * (recipe.num_inference_steps * step_flops(model, recipe) + decoding)


def step_flops(model: Architecture, recipe: Recipe, text_tokens: int = 0) -> float:
    """The work of all branches in one step."""
    tokens, branches = chunk_tokens(model, recipe), 2 if recipe.guided else 1
    alone = pass_flops(model, tokens, text_tokens)
    if not recipe.transfer:
        return branches * alone
    # Each control attends together with the video, which passes the linear layers only once.
    count, config = len(recipe.controls), model.transformer
    repeated = 2 * config.num_hidden_layers * tokens * config.block_parameters()
    controlled = count * pass_flops(model, 2 * tokens, text_tokens) - (count - 1) * repeated
    return branches * controlled + (alone if recipe.transfer.guidance != 1 else 0)


def chunk_tokens(model: Architecture, recipe: Recipe) -> int:
    """The tokens of one chunk's video and actions."""
    shape = recipe.chunk_shape
    return model.video_tokens(*shape) + (shape[2] - 1 if recipe.actions else 0)


def pass_flops(model: Architecture, tokens: int, text_tokens: int = 0) -> float:
    """The work of one guidance branch in one pass through the generation tower."""
    config = model.transformer
    attention = 4 * (tokens + text_tokens) * config.num_attention_heads * config.head_dim
    return float(config.num_hidden_layers * tokens * (2 * config.block_parameters() + attention))


def decode_flops(model: Architecture, width: int, height: int, num_frames: int) -> float:
    """The 3x3 convolutions of the VAE decoder, which are nearly all of its work."""
    frames, rows, columns = model.latent_shape(width, height, num_frames)
    widths, doubles = model.vae.decoder_widths, model.vae.temperal_downsample[::-1]
    pixels = rows * columns
    products = frames * pixels * 4 * 27 * widths[0] ** 2
    for level, (entering, leaving) in enumerate(pairwise(widths)):
        convolutions = entering + (2 * model.vae.num_res_blocks + 1) * leaving
        products += frames * pixels * 27 * leaving * convolutions
        if level < len(doubles):
            frames, pixels = 2 * frames - 1 if doubles[level] else frames, 4 * pixels
            products += frames * pixels * 9 * leaving**2
    return 2.0 * products
