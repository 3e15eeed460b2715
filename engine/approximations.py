"""Gives a new generation the approximations that its recipe asks for, where they can help."""

from collections.abc import Mapping, Sequence

import torch

from ..spec.architecture import TransformerConfig
from ..spec.forcing import Forced
from ..spec.recipe import Recipe
from ..spec.sparse import FP8_PAGE, PAGE
from ..spec.window import Window
from .fp8_attention import GuardedFp8Attention, inner_steps
from .generation import Generation
from .guidance import Branch
from .guidance_cache import GuidanceEstimator
from .model import linear
from .parallel.mesh import Mesh
from .sampling.step_cache import StepCache
from .sparse.attention import AttentionCall, BlockSparseAttention
from .sparse.tiles import Tiles
from .streams import Stream

_NEEDS_HOPPER = "it needs bfloat16 and FlashAttention-3 on a Hopper GPU"
_NOT_WITH_VIEWS = "attention among cameras is always dense, and in the model's own precision"


def find_unused(
    recipe: Recipe,
    streams: Mapping[str, Stream],
    branches: Sequence[Branch],
    mesh: Mesh,
    least_fp8_tokens: int | None,
) -> dict[str, str]:
    """Return why each approximation that the recipe asks for must stay off, by its name.

    `least_fp8_tokens` is None if the device cannot attend in FP8.
    """
    reasons = {}
    if recipe.views:
        reasons = dict.fromkeys(
            sorted(recipe.speedups & {"fp8_attention", "sparse"}), _NOT_WITH_VIEWS
        )
    elif "fp8_attention" in recipe.speedups:
        if least_fp8_tokens is None:
            reasons["fp8_attention"] = _NEEDS_HOPPER
        elif sum(len(stream.positions) for stream in streams.values()) < least_fp8_tokens:
            reasons["fp8_attention"] = "a clip this small is faster with attention in bfloat16"
        elif not inner_steps(len(branches[0].weights)):
            reasons["fp8_attention"] = "the first and last three steps stay in bfloat16"
    if "guidance_cache" in recipe.speedups:
        if len(branches) == 1:
            reasons["guidance_cache"] = "this job has no guidance"
        elif mesh.cfg.size > 1:
            reasons["guidance_cache"] = "under CFG parallelism the branches run side by side"
    return reasons


def find_unused_in_history(
    recipe: Recipe, window: Window, least_fp8_tokens: int | None
) -> dict[str, str]:
    """Return why a causal job that asks for FP8 attention cannot have it, as `find_unused` does."""
    if recipe.views:
        return {"fp8_attention": _NOT_WITH_VIEWS}
    if least_fp8_tokens is None:
        return {"fp8_attention": _NEEDS_HOPPER}
    if window.kept * window.frame_tokens < least_fp8_tokens:
        return {"fp8_attention": "a history this small is faster with attention in bfloat16"}
    return {}


def add_to(generation: Generation, config: TransformerConfig, mesh: Mesh, forced: Forced) -> None:
    """Add each approximation that was asked for. One that stays off is added for its report."""
    asked, steps = generation.recipe.speedups, len(generation.schedule.timesteps)
    used = asked.difference(generation.unused)
    fp8_steps = inner_steps(steps) if "fp8_attention" in used else []
    if "fp8_attention" in asked:
        generation.fp8_attention = GuardedFp8Attention(config, fp8_steps, mesh)
    if "cache" in asked:
        generation.cache = StepCache(generation.schedule.sigmas, mesh.world)
    # Under FP8, the estimator also keeps the steps that the step cache skips from flickering.
    fp8_linears = any(isinstance(strategy, linear.Fp8) for strategy in generation.strategies)
    steadies_skips = "cache" in asked and bool(fp8_linears or fp8_steps)
    if "guidance_cache" in asked or steadies_skips:
        generation.guidance_cache = GuidanceEstimator(
            generation.branches,
            mesh.world,
            saves_passes="guidance_cache" in used,
            steadies_skips=steadies_skips,
            forced=forced.guidance_reuse,
        )
    if "sparse" in used and (tolerance := generation.recipe.attention_tolerance):
        tiles = _tile(generation, also_fp8=bool(fp8_steps))
        share = forced.sparse_share
        generation.sparse = BlockSparseAttention(config, tiles, steps, tolerance, mesh, share)
        if not tiles:
            warning = "speedup sparse has no effect: too few video tokens are generated"
            generation.warnings.append(warning)


def _tile(generation: Generation, also_fp8: bool) -> dict[AttentionCall, Tiles]:
    """Return the tiles of each attention call that has enough keys to choose from."""
    pages = {False: PAGE, True: FP8_PAGE} if also_fp8 else {False: PAGE}
    tiled = {}
    for number, group in enumerate(generation.groups):
        streams = [generation.streams[name] for name in group.branches[0].streams]
        # With several controls, each attends with the video alone, which is the last stream.
        pairs = [[stream, streams[-1]] for stream in streams if stream.control_weight is not None]
        for control, seen in enumerate(pairs or [streams]):
            noisy = [stream.noisy_tokens.cpu() & (stream.modality == "video") for stream in seen]
            positions, device = [stream.positions for stream in seen], seen[0].latents.device
            for in_fp8, page in pages.items():
                if tiles := Tiles.of(positions, torch.cat(noisy), device, page):
                    tiled[AttentionCall(number, control, in_fp8)] = tiles
    return tiled
