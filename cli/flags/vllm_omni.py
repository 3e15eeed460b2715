"""vLLM-Omni's flags and `--deploy-config`, which reelq takes so that its launch lines work."""

import inspect
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from ...spec.errors import CannotServe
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
# The keys in NVIDIA's own files get no warning: reelq does what they ask, or has no use for them.
_HARMLESS_KEYS = {
    "pipeline",
    "async_chunk",
    "distributed_executor_backend",
    "stages",
    "stage_id",
    "max_num_seqs",
    "enforce_eager",
    "trust_remote_code",
    "model_class_name",
    "model_config",
    "guardrails",
    "offload_guardrail_models",
    "policy_server_config",
    "default_sampling_params",
}
_USUAL_SAMPLING = {"extra_args": {"format_prompt_as_json": True}}


def default_speedup(quantization: Quantization, cache_backend: CacheBackend) -> Speedups:
    """Return the speedups that vLLM-Omni's two flags stand for."""
    if cache_backend == "none":
        return quantization
    return "cache" if quantization == "none" else ("cache", quantization)


def ignored_flags() -> dict[str, inspect.Parameter]:
    """Return hidden flags that only print a warning."""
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


def leaves_guardrails_on(path: Path) -> bool:
    """Read a `--deploy-config` file, of which reelq uses only the `guardrails` switch."""
    config = _read_yaml(path)
    match config:
        case {"stages": [dict() as stage]} if isinstance(stage.get("model_config") or {}, dict):
            model_config = stage.get("model_config") or {}
        case _:
            raise CannotServe(f"--deploy-config: {path} should have `stages`, a list of one stage")
    sampling = stage.get("default_sampling_params")
    if sampling and sampling != _USUAL_SAMPLING:
        raise CannotServe(
            "--deploy-config: reelq would make other clips than default_sampling_params asks for; "
            "put those defaults in the checkpoint's reelq.json, or in each request"
        )
    if ignored := [
        str(key) for key in (*config, *stage, *model_config) if key not in _HARMLESS_KEYS
    ]:
        note(f"warning: --deploy-config: {', '.join(ignored)} has no effect; use reelq's flags")
    wanted = model_config.get("guardrails", True)
    if not isinstance(wanted, bool):
        raise CannotServe(f"--deploy-config: guardrails is {wanted!r}; write true or false")
    return wanted


def _read_yaml(path: Path) -> Any:
    import yaml

    try:
        return yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise CannotServe(f"--deploy-config: cannot read {path}: {error.strerror}") from None
    except yaml.YAMLError as error:
        cause = " ".join(str(error).split())
        raise CannotServe(f"--deploy-config: {path} is not YAML: {cause}") from None
