"""Adapters, FP8 checkpoints and the framework's exports, made from the small checkpoints."""

import functools
import json
import re
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from reelq.engine.checkpoint.source import fetch
from reelq.engine.devices import take_device
from reelq.engine.engine import Engine
from reelq.spec.options import EngineOptions
from reelq.worker.placement import place

from .checkpoints import _scratch, checkpoint, copy_of, edit_json

GENERATION_ATTENTION = ["add_q_proj", "add_k_proj", "add_v_proj", "to_add_out"]
ADAPTERS = {
    # This has every linear layer of both towers, and the options that change a layer's gain.
    "whole": dict(
        target_modules="all-linear",
        r=4,
        lora_alpha=6,
        rank_pattern={"to_k": 2, "^proj_out": 3},
        alpha_pattern={r"layers\.1\.mlp_moe_gen\.up_proj": 1},
    ),
    # This leaves out a part of each fused layer, and the text tower.
    "partial": dict(
        target_modules=r".*(add_v_proj|mlp_moe_gen\.up_proj)", r=4, lora_alpha=3, use_rslora=True
    ),
    "nvidia": dict(target_modules=GENERATION_ATTENTION, r=4, lora_alpha=8),
}
NVIDIAS_POLICY = {
    "schema_version": 1,
    "type": "first_last_n",
    "index_space": "denoising_loop_iteration",
    "scope": ["transformer"],
    "default_mode": "native",
    "first_steps": {"count": 3, "mode": "a16"},
    "last_steps": {"count": 3, "mode": "a16"},
    "overlap": "a16",
    "reasoner": "a16",
}
_FRAMEWORK_NAMES = {
    r"\.add_([qkv])_proj\.": r".\1_proj_moe_gen.",
    r"\.to_add_out\.": ".o_proj_moe_gen.",
    r"\.norm_added_([qk])\.": r".\1_norm_moe_gen.",
    r"\.to_([qkv])\.": r".\1_proj.",
    r"\.to_out\.": ".o_proj.",
    r"\.norm_([qk])\.": r".\1_norm.",
    r"^proj_in": "vae2llm",
    r"^proj_out": "llm2vae",
    r"^action_proj_in": "action2llm",
    r"^action_proj_out": "llm2action",
    r"^audio_proj_in": "sound2llm",
    r"^audio_proj_out": "llm2sound",
    r"^audio_modality": "sound_modality",
    r"linear_1": "mlp.0",
    r"linear_2": "mlp.2",
    r"^(layers|embed_tokens|norm)": r"language_model.model.\1",
    r"^lm_head": "language_model.lm_head",
    r"^": "model.net.",
}


def served(model, layout=None, **options):
    """The plan of a worker that was given these flags. `adapters` maps names to paths."""
    options["adapters"] = tuple((n, str(p)) for n, p in options.get("adapters", {}).items())
    options |= {"layout": layout} if layout else {}
    return replace(place(EngineOptions(str(model), device="cpu", **options)).replicas[0], threads=1)


def engine_of(plan):
    return Engine(plan, fetch(plan.card), take_device(plan))


def new_pipeline(folder):
    import diffusers

    pipe = diffusers.Cosmos3OmniPipeline.from_pretrained(folder)
    pipe.set_progress_bar_config(disable=True)
    return pipe


@functools.cache
def peft_adapter(name):
    """The folder in which the real PEFT saved an adapter for `nano`."""
    import diffusers
    import peft

    torch.manual_seed(len(name))
    model = diffusers.Cosmos3OmniTransformer.from_pretrained(checkpoint("nano") / "transformer")
    config = peft.LoraConfig(init_lora_weights=False, **ADAPTERS[name])
    peft.get_peft_model(model, config).save_pretrained(folder := Path(_scratch().name, name))
    return folder


def with_adapter(folder, name, scale=1.0):
    """diffusers' pipeline, into which PEFT has loaded that adapter."""
    import peft

    pipe = new_pipeline(folder)
    peft.PeftModel.from_pretrained(pipe.transformer, peft_adapter(name))
    for layer in pipe.transformer.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.set_scale("default", scale)
    return pipe


def adapter_tensors(name):
    tensors = load_file(peft_adapter(name) / "adapter_model.safetensors")
    return {key.removeprefix("base_model.model."): each.clone() for key, each in tensors.items()}


def transformer_tensors(folder):
    files = folder.glob("transformer/*.safetensors")
    return {name: each.clone() for path in files for name, each in load_file(path).items()}


def with_tensors(parent, tensors, **config):
    """A copy of `nano` with another transformer."""
    folder = copy_of("nano", parent)
    for path in folder.glob("transformer/*.safetensors*"):
        path.unlink()
    save_file(tensors, folder / "transformer/diffusion_pytorch_model.safetensors")
    edit_json(folder / "transformer/config.json", **config)
    return folder


def quantization_config(policy):
    runtime = {"runtime": {"diffusion_step_policy": policy}} if policy else {}
    return {"quant_method": "modelopt", "quant_algo": "FP8", **runtime}


@functools.cache
def fp8_checkpoints():
    """`nano` with the tensors of NVIDIA's FP8 releases, and the same weights dequantized."""
    narrow, wide = (transformer_tensors(checkpoint("nano")) for _ in range(2))
    projections = [name for name in wide if name.startswith("layers.") and wide[name].ndim == 2]
    for index, name in enumerate(sorted(projections)):
        weight = wide[name] * (1 + index % 4 / 2)  # Fused projections must differ in scale.
        scale = weight.abs().max() / 448
        narrow[name] = (weight / scale).to(torch.float8_e4m3fn)
        narrow[f"{name}_scale"] = scale
        narrow[name.replace(".weight", ".input_scale")] = torch.tensor(0.02)
        wide[name] = narrow[name].float() * scale
    scratch, config = Path(_scratch().name), quantization_config(NVIDIAS_POLICY)
    return (
        with_tensors(scratch / "fp8", narrow, quantization_config=config),
        with_tensors(scratch / "dequantized", wide),
    )


def framework_names(tensors):
    for ours, theirs in _FRAMEWORK_NAMES.items():
        tensors = {re.sub(ours, theirs, name): each for name, each in tensors.items()}
    return tensors


def export(folder, tensors, **config):
    """A folder as cosmos-framework's `export_model` writes it, in two shards."""
    folder.mkdir()
    items = list(framework_names(tensors).items())
    for index in range(2):
        save_file(dict(items[index::2]), folder / f"model-0000{index + 1}-of-00002.safetensors")
    document = {"model_type": "cosmos3_omni", "model": {"config": config}}
    (folder / "config.json").write_text(json.dumps(document))
    return folder
