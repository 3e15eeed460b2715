"""The MODEL argument and the engine flags, declared once for every command that runs a model."""

import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from ...spec.errors import CannotServe, InvalidRequest
from ...spec.jsontext import load_json
from ...spec.layout import Layout, parse_layouts
from ...spec.options import Device, Dtype, EngineOptions
from ...spec.presets import DEFAULT_MODEL
from ...spec.prompts import plain_text
from ...spec.request import POOL_PATTERN, parse_fields
from . import with_parameters
from .request import text_or_file
from .vllm_omni import (
    CacheBackend,
    Quantization,
    default_speedup,
    ignored_flags,
    leaves_guardrails_on,
)

_Pipeline = Literal["Cosmos3OmniDiffusersPipeline", "Cosmos3OmniPipeline"]


def _flag(text: str, *names: str, **limits: Any) -> Any:
    return typer.Option(*names, help=text, **limits)


def _engine_options(
    model: Annotated[
        str,
        typer.Argument(
            help="A Hugging Face model id, a folder in diffusers' layout, demo, or "
            "random:nano|super|edge|tiny|nano-policy|tiny-policy for random weights."
        ),
    ] = DEFAULT_MODEL,
    revision: Annotated[
        str | None, _flag("The model's branch, tag or commit on Hugging Face.")
    ] = None,
    served_model_name: Annotated[
        list[str] | None,
        _flag("Another name by which requests may ask for the model. May be repeated."),
    ] = None,
    base_model: Annotated[
        str | None,
        _flag("If MODEL is an export of NVIDIA's framework, the model that it was tuned from."),
    ] = None,
    lora: Annotated[
        list[str] | None,
        _flag(
            "A LoRA adapter that requests may ask for by NAME. PATH is a file, a folder or a "
            "Hugging Face id. May be repeated.",
            metavar="NAME=PATH",
        ),
    ] = None,
    default_negative_prompt_file: Annotated[
        Path | None, _flag("Holds the negative prompt for requests that have none.")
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
    mix: Annotated[
        str | None,
        _flag(
            "Run replicas of several layouts on one queue, such as 1xcfg2-ulysses2,4x1: one of "
            "four GPUs and four of one. It replaces --replicas and the flags for a layout.",
            metavar="LAYOUTS",
        ),
    ] = None,
    elastic: Annotated[
        bool,
        _flag(
            "Let --replicas of one GPU each join forces for an interactive job, and then go on "
            "with their own.",
            "--elastic",
        ),
    ] = False,
    max_batch: Annotated[
        int,
        _flag(
            "Let each replica step up to this many small jobs together. Their clips then differ "
            "by rounding from one run to the next.",
            min=1,
            max=16,
        ),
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
    # These let vLLM-Omni's launch lines work. The last three ask for nothing that reelq needs.
    cosmos3_no_guardrails: Annotated[
        bool, _flag("", "--cosmos3-no-guardrails", hidden=True)
    ] = False,
    omni: Annotated[bool, _flag("", "--omni", hidden=True)] = False,
    trust_remote_code: Annotated[bool, _flag("", "--trust-remote-code", hidden=True)] = False,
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
    if mix is not None and (replicas, layout) != (1, Layout()):
        raise CannotServe(
            "--mix names the replicas and their layouts itself, as in 1xcfg2-ulysses2,4x1 or "
            "1xtp4,4xoffload; leave out --replicas and the flags for a layout"
        )
    if elastic and (mix is not None or replicas == 1 or layout != Layout()):
        raise CannotServe(
            "--elastic chooses each job's layout itself, and every GPU holds the whole model. Give "
            "it --replicas with the number of GPUs, 2 or more, and no --mix or flag for a layout"
        )
    return EngineOptions(
        model=model,
        served_names=tuple(served_model_name or ()),
        revision=revision,
        base_model=base_model,
        adapters=_adapters(lora or []),
        negative_prompt=_negative_prompt(default_negative_prompt_file),
        device=device,
        dtype=dtype,
        replicas=replicas,
        layout=layout,
        mix=() if mix is None else tuple(parse_layouts(mix, "--mix")),
        elastic=elastic,
        max_batch=max_batch,
        max_gpu_memory=max_gpu_memory,
        init_timeout=init_timeout,
        guardrails=guardrails,
        require_guardrails=require_guardrails,
        speedup=default_speedup(quantization, cache_backend),
    )


def _adapters(flags: list[str]) -> tuple[tuple[str, str], ...]:
    """Parse each `--lora NAME=PATH`."""
    paths: dict[str, str] = {}
    for flag in flags:
        name, _, path = flag.partition("=")
        if not (path and re.fullmatch(POOL_PATTERN, name)):
            raise CannotServe(
                f"--lora {flag} should be NAME=PATH, with a name of up to 63 letters, digits and "
                ". _ -"
            )
        if paths.setdefault(name, path) != path:
            raise CannotServe(f"--lora has two adapters named {name}; rename one")
    return tuple(paths.items())


def _negative_prompt(file: Path | None) -> str:
    """Read a pool's default negative prompt.

    JSON loses its indentation, which would take many tokens and was not there in training.
    """
    text = text_or_file("default-negative-prompt", None, file) or ""
    try:
        prompt = load_json(text) if text.startswith("{") else text
        return plain_text(parse_fields({"negative_prompt": prompt}).negative_prompt)
    except InvalidRequest as error:
        raise CannotServe(f"--default-negative-prompt-file: {error}") from None


def with_engine_flags(
    command: Callable[..., None], default_model: str = DEFAULT_MODEL, *, worker: bool = False
) -> Callable[..., None]:
    """Give a command the flags above in place of its parameter `engine: EngineOptions`.

    Only a command that is about a whole `worker` gets `--mix`, `--elastic`, `--max-batch` and a
    served name.
    """
    flags = dict(inspect.signature(_engine_options).parameters)
    ignored = ignored_flags()
    flags["model"] = flags["model"].replace(default=default_model)
    if not worker:
        del flags["mix"], flags["elastic"], flags["max_batch"], flags["served_model_name"]
    own = inspect.signature(command, eval_str=True).parameters

    def run(**values: Any) -> None:
        engine = _engine_options(**{name: values.pop(name) for name in flags})
        command(engine=engine, **{name: values[name] for name in values.keys() - ignored})

    kept = [parameter for name, parameter in own.items() if name != "engine"]
    return with_parameters(run, command, [*kept, *flags.values(), *ignored.values()])
