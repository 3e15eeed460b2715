"""Reading checkpoints as they are published, and naming what is wrong with a broken one."""

import json
import shutil

import huggingface_hub.constants
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from reelq.engine.checkpoint.source import describe, fetch
from reelq.engine.text.cache import TextCache
from reelq.spec.errors import CannotServe
from support.checkpoints import checkpoint, copy_of, edit_json
from support.engines import load_engine, render
from support.oracle import engine

WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"
SCHEDULER = "scheduler/scheduler_config.json"


def edit_tensors(path, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(change(tensors), path)


def test_nano_is_tested_in_shards():
    assert len(list(checkpoint("nano").glob("transformer/*-of-*.safetensors"))) > 1


# The configs of Cosmos3-Nano or -Edge have these too.
UNUSED_BY_DIFFUSERS = dict(
    backbone_type="cosmos3_edge_nemotron_dense",
    freeze_und=False,
    initializer_range=0.02,
    joint_attn_implementation="two_way",
    max_action_dim=64,
    max_position_embeddings=262144,
    model_type="qwen3_vl_text",
    position_embedding_type="unified_3d_mrope",
    qk_norm=False,
    qk_norm_for_diffusion=True,
    temporal_compression_factor=4,
    temporal_compression_factor_sound=1,
    use_cache=True,
    use_moe=True,
    video_temporal_causal=False,
)


def test_published_quirks_change_nothing(tmp_path):
    folder = copy_of("edge", tmp_path)
    edit_json(folder / "model_index.json", _class_name="Cosmos3OmniDiffusersPipeline")
    edit_json(folder / "transformer/config.json", **UNUSED_BY_DIFFUSERS)
    edit_json(folder / "vae/config.json", clip_output=False)
    edit_json(folder / SCHEDULER, _class_name="Cosmos3EdgeUniPCMultistepScheduler")
    edit_tensors(
        folder / WEIGHTS,
        lambda old: (
            {f"model.{name}": tensor for name, tensor in old.items() if "lm_head" not in name}
            | {"vision_encoder.unused": torch.ones(1)}
        ),
    )
    np.testing.assert_array_equal(render(load_engine(folder)).frames, render(engine("edge")).frames)


def test_edge_brings_its_own_defaults_and_schedule(tmp_path):
    folder = copy_of("edge", tmp_path)
    edit_json(folder / "model_index.json", use_native_flow_schedule=True)
    card = describe(str(folder))
    assert card.architecture.scheduler.use_native_flow_schedule
    assert (card.defaults.size, card.defaults.flow_shift) == ("480p", 3)


def test_missing_and_misshapen_tensors_are_all_named(tmp_path):
    def damage(tensors):
        del tensors["layers.1.self_attn.add_k_proj.weight"]
        return tensors | {"proj_out.bias": torch.ones(7)}

    folder = copy_of("super", tmp_path)
    edit_tensors(folder / WEIGHTS, damage)
    with pytest.raises(CannotServe) as refusal:
        load_engine(folder)
    assert "layers.1.self_attn.add_k_proj.weight is missing" in refusal.value.message
    assert "proj_out.bias has shape [7], not [32]" in refusal.value.message


def cut(path):
    path.write_bytes(path.read_bytes()[:-100])


DAMAGE = {
    "download it again": lambda f: cut(f / WEIGHTS),
    "cannot be read as JSON": lambda f: cut(f / "vae/config.json"),
    "model_index.json is missing": lambda f: (f / "model_index.json").unlink(),
    "has no tokenizer": lambda f: shutil.rmtree(f / "text_tokenizer"),
    "is for WanPipeline": lambda f: edit_json(f / "model_index.json", _class_name="WanPipeline"),
    'hidden_act = "gelu"': lambda f: edit_json(f / "transformer/config.json", hidden_act="gelu"),
    "thresholding = true": lambda f: edit_json(f / SCHEDULER, thresholding=True),
    "defaults.steps": lambda f: (f / "reelq.json").write_text('{"defaults": {"steps": 3}}'),
    "serve the BF16 checkpoint": lambda f: edit_json(
        f / "transformer/config.json", quantization_config={"quant_method": "modelopt"}
    ),
}


@pytest.mark.parametrize("words", DAMAGE)
def test_broken_checkpoint_is_refused_with_its_cause(tmp_path, words):
    folder = copy_of("super", tmp_path)
    DAMAGE[words](folder)
    with pytest.raises(CannotServe) as refusal:
        load_engine(folder)
    assert words in refusal.value.message


def test_configs_saved_with_a_byte_order_mark_are_read(tmp_path):
    config = copy_of("super", tmp_path) / "transformer/config.json"
    config.write_text(json.dumps(json.loads(config.read_text())), encoding="utf-8-sig")
    assert describe(str(config.parents[1])).architecture == engine("super").architecture


def test_hub_model_stays_at_the_commit_that_was_described(tmp_path, monkeypatch):
    """Through the real hub client, on its cache."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository, first, second = tmp_path / "models--acme--cosmos", "a" * 40, "b" * 40
    for commit, name in ((first, "nano"), (second, "edge")):
        shutil.copytree(checkpoint(name), repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(first)

    card = describe("acme/cosmos")
    (repository / "refs/main").write_text(second)
    assert (card.revision, fetch(card).name) == (first, first)
    assert describe("acme/cosmos").revision == second
    pinned = describe("acme/cosmos", first)
    assert pinned == card and pinned.architecture == engine("nano").architecture
    with pytest.raises(CannotServe, match=r"Could not download acme/other.*HF_TOKEN"):
        describe("acme/other")


@pytest.mark.parametrize("name", ["Nano", "", "random:huge", "x" * 5000])
def test_unknown_model_lists_the_kinds_of_name(name):
    with pytest.raises(CannotServe, match=r"hub id.*demo, random:nano"):
        describe(name)


def test_text_tower_runs_once_for_each_new_prompt():
    tiny, lengths = load_engine("random:tiny"), []
    tiny.model.text.register_forward_pre_hook(lambda _, given: lengths.append(given[0].shape[1]))
    first = render(tiny, prompt="one", negative_prompt="a b c")
    render(tiny, prompt="and two", negative_prompt="a b c")
    again = render(tiny, prompt="one", negative_prompt="a b c")
    assert lengths == [7, 9, 8]
    np.testing.assert_array_equal(again.latents, first.latents)


def test_text_cache_keeps_what_was_used_last_within_its_bound():
    cache = TextCache(limit=100)
    for key in (1, 2):
        cache.put((key,), torch.zeros(10))
    cache.get((1,))
    cache.put((3,), torch.zeros(10))
    cache.put((4,), torch.zeros(26))
    assert [key for key in range(5) if cache.get((key,)) is not None] == [1, 3]
    assert cache.bytes == 80
