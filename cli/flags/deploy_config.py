"""Reads vLLM-Omni's `--deploy-config` file, of which reelq uses only the `guardrails` switch."""

from pathlib import Path
from typing import Any

from ...spec.errors import CannotServe
from ..output import note

# The keys in NVIDIA's own files get no warning: reelq does what they ask, or has no use for them.
_HARMLESS = {
    *("pipeline", "async_chunk", "distributed_executor_backend", "stages", "stage_id"),
    *("max_num_seqs", "enforce_eager", "trust_remote_code", "model_class_name", "model_config"),
    *("guardrails", "offload_guardrail_models", "policy_server_config", "default_sampling_params"),
}
_USUAL_SAMPLING = {"extra_args": {"format_prompt_as_json": True}}


def leaves_guardrails_on(path: Path) -> bool:
    config = _read(path)
    match config:
        case {"stages": [dict() as stage]} if isinstance(stage.get("model_config") or {}, dict):
            model_config = stage.get("model_config") or {}
        case _:
            raise CannotServe(f"--deploy-config: {path} should have `stages`, a list of one stage")
    if (stage.get("default_sampling_params") or _USUAL_SAMPLING) != _USUAL_SAMPLING:
        raise CannotServe(
            "--deploy-config: reelq would make other clips than default_sampling_params asks for; "
            "put those defaults in the checkpoint's reelq.json, or in each request"
        )
    if ignored := [str(key) for key in (*config, *stage, *model_config) if key not in _HARMLESS]:
        note(f"warning: --deploy-config: {', '.join(ignored)} has no effect; use reelq's flags")
    if not isinstance(wanted := model_config.get("guardrails", True), bool):
        raise CannotServe(f"--deploy-config: guardrails is {wanted!r}; write true or false")
    return wanted


def _read(path: Path) -> Any:
    import yaml

    try:
        return yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise CannotServe(f"--deploy-config: cannot read {path}: {error.strerror}") from None
    except yaml.YAMLError as error:
        cause = " ".join(str(error).split())
        raise CannotServe(f"--deploy-config: {path} is not YAML: {cause}") from None
