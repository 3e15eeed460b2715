"""vLLM-Omni's flags for speed, which reelq takes so that published launch lines work."""

import inspect
from typing import Annotated, Any, Literal

import typer

from ...spec.speedups import Speedups
from ..output import note

Quantization = Literal["none", "fp8"]
CacheBackend = Literal["none", "sea_cache", "cache_dit"]

# These tune parts of vLLM-Omni that reelq does not have, or settles by itself.
_SWITCHES = "enforce_eager", "vae_use_slicing", "vae_use_tiling"
_SETTINGS = (
    "cache_config",
    "diffusion_attention_backend",
    "diffusion_attention_config",
    "robot_openpi_idle_timeout",
    "vae_fast_path",
    "vae_patch_parallel_size",
)


def default_speedup(quantization: Quantization, cache_backend: CacheBackend) -> Speedups:
    if cache_backend == "none":
        return quantization
    return "cache" if quantization == "none" else ("cache", quantization)


def ignored_flags() -> dict[str, inspect.Parameter]:
    """Hidden flags that only print a warning."""
    types = dict.fromkeys(_SWITCHES, bool) | dict.fromkeys(_SETTINGS, str)
    return {
        name: inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[kind, typer.Option(hidden=True, callback=_warn_if_given)],
        )
        for name, kind in types.items()
    }


def _warn_if_given(param: typer.CallbackParam, value: Any) -> None:
    if value is not None:
        note(f"warning: {param.opts[0]} is a flag of vLLM-Omni's, and has no effect here")
