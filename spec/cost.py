"""Floating-point operations that a generation takes, by stage."""

from itertools import pairwise

from .architecture import Architecture
from .card import ModelCard
from .recipe import Recipe


def flops(recipe: Recipe, card: ModelCard) -> float:
    """The work of the whole job, apart from encoding. `guidance_interval` is ignored."""
    model, decodes = card.architecture, "video" in recipe.decoded_streams
    passes = recipe.num_inference_steps * (2 if recipe.guided else 1)
    decoding = decode_flops(model, *recipe.chunk_shape) if decodes else 0
    return recipe.num_chunks * (passes * pass_flops(model, chunk_tokens(model, recipe)) + decoding)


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
