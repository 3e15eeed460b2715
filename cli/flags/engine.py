"""The MODEL argument and the engine flags, declared once for every command that runs a model."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from ...spec.errors import CannotServe
from ...spec.layout import Layout
from ...spec.options import Device, Dtype, EngineOptions
from ...spec.presets import DEFAULT_MODEL
from .deploy_config import leaves_guardrails_on
from .signature import with_parameters
from .vllm_omni import CacheBackend, Quantization, default_speedup, ignored_flags

_Pipeline = Literal["Cosmos3OmniDiffusersPipeline", "Cosmos3OmniPipeline"]


def _flag(text: str, *names: str, **limits: Any) -> Any:
    return typer.Option(*names, help=text, **limits)


def _engine_options(
    model: Annotated[
        str,
        typer.Argument(
            help="A Hugging Face model id, a folder in diffusers' layout, demo, or "
            "random:nano|super|edge|tiny for random weights."
        ),
    ] = DEFAULT_MODEL,
    revision: Annotated[
        str | None, _flag("The model's branch, tag or commit on Hugging Face.")
    ] = None,
    device: Annotated[
        Device | None, _flag("Where the model runs. Default: a GPU if there is one.")
    ] = None,
    dtype: Annotated[
        Dtype | None, _flag("The weights' type. Default: bfloat16 on a GPU, float32 on a CPU.")
    ] = None,
    replicas: Annotated[
        int, _flag("How many copies of the model to run, each on its own GPUs.", min=1)
    ] = 1,
    tensor_parallel_size: Annotated[
        int, _flag("Split each layer's weights across this many GPUs.", min=1)
    ] = 1,
    cfg_parallel_size: Annotated[
        int, _flag("2 runs the positive and the negative prompt on separate GPUs.", min=1)
    ] = 1,
    ulysses_degree: Annotated[
        int,
        _flag(
            "Split the video's tokens across this many GPUs.", "--ulysses-degree", "--usp", min=1
        ),
    ] = 1,
    use_hsdp: Annotated[
        bool,
        _flag("Save memory by sharding the weights across the CFG and Ulysses GPUs.", "--use-hsdp"),
    ] = False,
    hsdp_shard_size: Annotated[
        int | None, _flag("With --use-hsdp, how many GPUs share one copy of the weights.", min=1)
    ] = None,
    enable_layerwise_offload: Annotated[
        bool,
        _flag(
            "Keep the layers that do not fit on the GPU in host memory.",
            "--enable-layerwise-offload",
        ),
    ] = False,
    max_gpu_memory: Annotated[
        float | None, _flag("The most memory to use on each GPU, in GiB.", min=0.001, max=1e6)
    ] = None,
    init_timeout: Annotated[
        float,
        _flag(
            "Seconds allowed for loading and warming up, not counting downloads.",
            min=0.001,
            max=1e6,
        ),
    ] = 1800,
    no_guardrails: Annotated[
        bool, _flag("Do not screen prompts or frames.", "--no-guardrails")
    ] = False,
    require_guardrails: Annotated[
        bool,
        _flag(
            "Screen prompts and frames for any model, and let no request opt out.",
            "--require-guardrails",
        ),
    ] = False,
    quantization: Annotated[
        Quantization, _flag("fp8 makes `speedup: fp8` the default for requests.")
    ] = "none",
    cache_backend: Annotated[
        CacheBackend, _flag("Either cache makes `speedup: cache` the default for requests.")
    ] = "none",
    deploy_config: Annotated[
        Path | None, _flag("A vLLM-Omni YAML file. Only its guardrails setting is used.")
    ] = None,
    # These let vLLM-Omni's launch lines work. The last two ask for what reelq always does.
    cosmos3_no_guardrails: Annotated[
        bool, _flag("", "--cosmos3-no-guardrails", hidden=True)
    ] = False,
    omni: Annotated[bool, _flag("", "--omni", hidden=True)] = False,
    model_class_name: Annotated[_Pipeline | None, _flag("", hidden=True)] = None,
) -> EngineOptions:
    configured = leaves_guardrails_on(deploy_config) if deploy_config else True
    guardrails = configured and not (no_guardrails or cosmos3_no_guardrails)
    if require_guardrails and not guardrails:
        raise CannotServe("Guardrails are both required and turned off; choose one")
    layout = Layout.from_flags(
        tensor_parallel_size,
        cfg_parallel_size,
        ulysses_degree,
        use_hsdp,
        hsdp_shard_size,
        enable_layerwise_offload,
    )
    return EngineOptions(
        model=model,
        revision=revision,
        device=device,
        dtype=dtype,
        replicas=replicas,
        layout=layout,
        max_gpu_memory=max_gpu_memory,
        init_timeout=init_timeout,
        guardrails=guardrails,
        require_guardrails=require_guardrails,
        speedup=default_speedup(quantization, cache_backend),
    )


def with_engine_flags(
    command: Callable[..., None], default_model: str = DEFAULT_MODEL
) -> Callable[..., None]:
    """Give a command the flags above in place of its parameter `engine: EngineOptions`."""
    flags, ignored = dict(inspect.signature(_engine_options).parameters), ignored_flags()
    flags["model"] = flags["model"].replace(default=default_model)
    own = inspect.signature(command, eval_str=True).parameters

    def run(**values: Any) -> None:
        engine = _engine_options(**{name: values.pop(name) for name in flags})
        command(engine=engine, **{name: values[name] for name in values.keys() - ignored})

    kept = [each for name, each in own.items() if name != "engine"]
    return with_parameters(run, command, [*kept, *flags.values(), *ignored.values()])
