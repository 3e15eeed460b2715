"""LoRA adapters and their files, with PEFT and diffusers as the oracle."""

import functools
import shutil
from dataclasses import replace

import diffusers
import numpy as np
import peft
import pytest
import torch
from safetensors.torch import save_file

from reelq.engine.checkpoint.adapter_files import read_adapter
from reelq.spec.errors import CannotServe
from reelq.spec.layout import Layout
from reelq.spec.memory import Residency
from support.checkpoints import TRANSFORMERS, checkpoint, edit_json
from support.engines import assert_same_clip, begin, finish, render, slow
from support.oracle import engine, reference
from support.ranks import on_ranks, over_gloo_and_nccl
from support.weights import (
    adapter_tensors,
    engine_of,
    framework_names,
    peft_adapter,
    served,
    with_adapter,
)

SOUND = dict(generate_sound=True, num_inference_steps=3)
JOBS = [("whole", 0.7), ("partial", 1.0)]


def plan(layout=None):
    return served(
        checkpoint("nano"), layout, adapters={name: peft_adapter(name) for name, _ in JOBS}
    )


@functools.cache
def adapted():
    return engine_of(plan())


@functools.cache
def expected(name, scale):
    return reference("nano", SOUND, with_adapter(checkpoint("nano"), name, scale))


def render_each(ours):
    return [render(ours, lora={"name": name, "scale": scale}, **SOUND) for name, scale in JOBS]


@pytest.mark.parametrize(
    "layout",
    [
        Layout(),
        Layout(offload=True),
        *map(slow, (Layout(tensor=2), Layout(cfg=2, ulysses=2, hsdp=4))),
    ],
    ids=lambda layout: layout.label,
)
@over_gloo_and_nccl
def test_adapter_gives_what_diffusers_gives_with_it(layout, placed):
    planned = replace(plan(layout), resident=Residency(0, 0) if layout.offload else None)
    planned = placed(planned)
    ranks = on_ranks(planned, render_each) if layout.gpus > 1 else [render_each(engine_of(planned))]
    base = render(engine("nano"), **SOUND)
    for clips in ranks:
        for clip, job in zip(clips, JOBS, strict=True):
            assert_same_clip(clip, expected(*job))
            assert np.abs(clip.latents - base.latents).max() > 0.05


def test_jobs_with_other_adapters_take_turns_and_leave_the_base_alone():
    ours = adapted()
    bits = [parameter.clone() for parameter in ours.model.generation.parameters()]
    loras = [{"name": "whole"}, None, {"name": "whole", "scale": -1}, {"name": "partial"}]
    jobs = [dict(lora=lora, num_inference_steps=2) for lora in loras]
    generations = [begin(ours, **job) for job in jobs]
    for generation in generations:
        ours.step(generation)
    clips = [finish(ours, generation).latents for generation in generations]
    for clip, job in zip(clips, jobs, strict=True):
        ours.text.cache.clear()
        np.testing.assert_array_equal(clip, render(ours, **job).latents)
    np.testing.assert_array_equal(clips[1], render(engine("nano"), **jobs[1]).latents)
    assert all(map(torch.equal, bits, ours.model.generation.parameters()))


def test_adapter_that_leaves_the_text_tower_alone_shares_the_cached_prompts():
    ours, sizes = adapted(), []
    ours.text.cache.clear()
    for lora in (None, {"name": "partial"}, {"name": "whole"}):
        begin(ours, lora=lora)
        sizes.append(ours.text.cache.bytes)
    assert sizes == [sizes[0], sizes[0], 2 * sizes[0]]


@pytest.mark.parametrize("speedup", ["fp8", "cache"])
def test_approximations_keep_the_adapter(speedup):
    job = dict(num_inference_steps=12, size="32x32", num_frames=5, lora={"name": "partial"})
    exact, base, close = (
        render(adapted(), **job | more).latents
        for more in ({}, {"lora": None}, {"speedup": speedup})
    )
    assert np.linalg.norm(close - exact) < 0.2 * np.linalg.norm(base - exact)


def digest(path):
    return served(checkpoint("nano"), adapters={"a": path}).card.adapters[0].sha256


def saved(folder, tensors, header=None):
    path = folder / "a.safetensors"
    save_file(tensors, path, header)
    return path


def renamed(old, new, prefix=""):
    return {
        prefix + key.replace(old, new): tensor for key, tensor in adapter_tensors("nvidia").items()
    }


def test_every_way_to_save_an_adapter_gives_the_same_content(tmp_path):
    original, ways = digest(peft_adapter("nvidia")), {}
    with_adapter(checkpoint("nano"), "nvidia").transformer.save_lora_adapter(tmp_path / "diffusers")
    ways["diffusers"] = digest(tmp_path / "diffusers")
    ways["PEFT's file"] = digest(peft_adapter("nvidia") / "adapter_model.safetensors")

    alphas = {key: torch.tensor(8.0).bfloat16() for key in renamed("lora_A.weight", "alpha")}
    alphas = {key: tensor for key, tensor in alphas.items() if key.endswith("alpha")}
    ways["alphas"] = digest(
        saved(tmp_path, renamed("lora_A", "lora.down", "transformer.") | alphas)
    )
    for key in "alpha", "lora_alpha", "ss_network_alpha":
        ways[key] = digest(saved(tmp_path, adapter_tensors("nvidia"), {key: "8.0"}))
    wrapped = renamed(".self_attn", "._checkpoint_wrapped_module.self_attn", "module._orig_mod.")
    ways["wrappers"] = digest(saved(tmp_path, wrapped, {"alpha": "8"}))
    no_config = digest(saved(tmp_path, renamed(".weight", ".default.weight")))
    config = tmp_path / "config.json"
    for alpha, name in ((8, "framework"), (4, "the rank")):
        config.write_text(f'{{"model": {{"config": {{"lora_alpha": {alpha}}}}}}}')
        ways[name] = digest(saved(tmp_path, framework_names(adapter_tensors("nvidia"))))
    assert ways.pop("the rank") == no_config != original
    assert ways == dict.fromkeys(ways, original)


def test_kohyas_names_reach_every_linear_layer(tmp_path):
    dotted = adapter_tensors("whole")
    for names in dotted, framework_names(dotted):
        joined = {}
        for name, tensor in names.items():
            layer, half, _ = name.rsplit(".", 2)
            half = {"lora_A": "lora_down", "lora_B": "lora_up"}[half]
            joined[f"lora_unet_{layer.replace('.', '_')}.{half}.weight"] = tensor
        assert digest(saved(tmp_path, joined)) == digest(saved(tmp_path, dotted))


def test_patterns_give_the_strength_that_peft_gives_to_a_wrapped_model(tmp_path):
    trained = torch.nn.Module()
    trained.transformer = diffusers.Cosmos3OmniTransformer(**TRANSFORMERS["nano"])
    patterns = {r"transformer\.layers\.0\..*": 1, r"^layers\.1\..*": 2, r"2\.self_attn\.\w+": 3}
    config = peft.LoraConfig(
        target_modules=["add_q_proj"], r=4, lora_alpha=6, alpha_pattern=patterns
    )
    peft.get_peft_model(trained, config).save_pretrained(tmp_path)
    theirs = [layer.self_attn.add_q_proj.scaling["default"] for layer in trained.transformer.layers]
    ours = read_adapter(tmp_path / "adapter_model.safetensors", engine("nano").architecture)
    assert [factors.gain for factors in ours.values()] == theirs == [1 / 4, 6 / 4, 3 / 4]


def test_header_with_two_alphas_is_refused(tmp_path):
    with pytest.raises(CannotServe, match="is not one alpha"):
        digest(saved(tmp_path, adapter_tensors("nvidia"), {"alpha": "1", "lora_alpha": "2"}))


Q = "layers.0.self_attn.add_q_proj"
FLAWS = {
    "layers.7.mlp.up_proj.lora_A.weight is not a LoRA factor": lambda tensors: tensors.update(
        {"layers.7.mlp.up_proj.lora_A.weight": torch.ones(4, 64)}
    ),
    "lora_magnitude_vector is not a LoRA factor": lambda tensors: tensors.update(
        {f"{Q}.lora_magnitude_vector": torch.ones(64)}
    ),
    rf"{Q}.lora_B.weight has shape \[32, 4\], not \[64, 4\]": lambda tensors: tensors.update(
        {f"{Q}.lora_B.weight": torch.ones(32, 4)}
    ),
    f"{Q}.lora_A.weight lacks its lora_B": lambda tensors: tensors.pop(f"{Q}.lora_B.weight"),
    "is for the same layer as": lambda tensors: tensors.update(
        {f"{Q}.lora_A.other.weight": torch.ones(4, 64)}
    ),
    f"{Q}.lora_A.weight in .* holds NaN": lambda tensors: tensors[f"{Q}.lora_A.weight"].div_(0),
    "holds no LoRA tensors": lambda tensors: tensors.clear(),
}


@pytest.mark.parametrize("words", FLAWS)
def test_flawed_adapter_stops_the_start_and_is_named(tmp_path, words):
    tensors = adapter_tensors("nvidia")
    FLAWS[words](tensors)
    with pytest.raises(CannotServe, match=words):
        engine_of(served(checkpoint("nano"), adapters={"a": saved(tmp_path, tensors)}))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"init_lora_weights": "pissa_niter_4"}, "changes the base model's weights"),
        ({"init_lora_weights": "astra"}, "changes the base model's weights"),
        ({"layer_replication": [[0, 2], [1, 3]]}, "only plain LoRA"),
        ({"r": 8}, r"has shape \[4, 64\], not \[8, 64\]"),
        ({"lora_alpha": "much"}, "config's lora_alpha"),
    ],
)
def test_config_that_does_not_go_with_the_tensors_is_refused(tmp_path, change, words):
    folder = shutil.copytree(peft_adapter("nvidia"), tmp_path / "a")
    edit_json(folder / "adapter_config.json", **change)
    with pytest.raises(CannotServe, match=words):
        digest(folder)


def test_pickles_and_missing_files_are_refused(tmp_path):
    pickle = tmp_path / "adapter_model.bin"
    pickle.touch()
    for path in (pickle, tmp_path):
        with pytest.raises(CannotServe, match="unpickles nothing"):
            digest(path)
    with pytest.raises(CannotServe, match="--lora a: There is no file or folder"):
        digest("runs/a.safetensors")


def test_rank_that_restarts_refuses_an_adapter_that_was_overwritten(tmp_path):
    tensors = adapter_tensors("nvidia")
    planned = served(checkpoint("nano"), adapters={"a": saved(tmp_path, tensors)})
    saved(tmp_path, {name: 2 * tensor for name, tensor in tensors.items()})
    with pytest.raises(CannotServe, match="has changed since the worker started"):
        engine_of(planned)
