"""Fine-tunes as NVIDIA's cosmos-framework exports them."""

import numpy as np
import pytest

from reelq.spec.binding import binding_of
from reelq.spec.errors import CannotServe, InvalidRequest
from support.checkpoints import checkpoint
from support.engines import assert_same_clip, recipe_for, render
from support.oracle import engine, reference
from support.weights import (
    adapter_tensors,
    engine_of,
    export,
    peft_adapter,
    served,
    transformer_tensors,
    with_adapter,
    with_tensors,
)

JOB = dict(num_inference_steps=2, generate_sound=True)


def tuned(folder):
    return served(folder, base_model=str(checkpoint("nano")))


def test_export_gives_the_clip_of_its_own_weights_with_the_bases_codecs(tmp_path):
    tensors = {
        name: 1.1 * tensor for name, tensor in transformer_tensors(checkpoint("nano")).items()
    }
    ours = engine_of(tuned(export(tmp_path / "export", tensors)))
    converted = engine_of(served(with_tensors(tmp_path, tensors)))
    clip, expected, base = (render(loaded, **JOB) for loaded in (ours, converted, engine("nano")))
    np.testing.assert_array_equal(clip.frames, expected.frames)
    np.testing.assert_array_equal(clip.sound, expected.sound)
    assert not np.array_equal(clip.frames, base.frames)
    assert ours.architecture == converted.architecture


def test_adapter_inside_an_export_is_applied_or_can_be_served_by_name(tmp_path):
    tensors = transformer_tensors(checkpoint("nano")) | adapter_tensors("nvidia")
    folder = export(tmp_path / "export", tensors, lora_alpha=8)
    expected = reference("nano", JOB, with_adapter(checkpoint("nano"), "nvidia"))
    assert_same_clip(render(engine_of(tuned(folder)), **JOB), expected)

    card = served(checkpoint("nano"), adapters={"a": folder, "b": peft_adapter("nvidia")}).card
    assert card.adapters[0].sha256 == card.adapters[1].sha256
    other = export(tmp_path / "other", tensors, lora_alpha=16)
    assert binding_of(tuned(other).card) != binding_of(tuned(folder).card)


def test_export_without_sound_or_actions_refuses_them_and_makes_video(tmp_path):
    tensors = transformer_tensors(checkpoint("nano"))
    kept = {
        name: tensor for name, tensor in tensors.items() if not name.startswith(("audio", "action"))
    }
    plan = tuned(export(tmp_path / "export", kept))
    assert plan.card.architecture.transformer.action_channels is None
    with pytest.raises(InvalidRequest, match="makes no sound"):
        recipe_for(plan.card, generate_sound=True)
    np.testing.assert_array_equal(render(engine_of(plan)).frames, render(engine("nano")).frames)


def test_base_model_is_needed_for_an_export_and_for_nothing_else(tmp_path):
    folder = export(tmp_path / "export", transformer_tensors(checkpoint("nano")))
    with pytest.raises(CannotServe, match="--base-model nvidia/Cosmos3-Nano"):
        served(folder)
    with pytest.raises(CannotServe, match="--base-model is for a folder that"):
        served("demo", base_model="demo")
    with pytest.raises(CannotServe, match=r"has shape \[272, 64\], not \[272, 48\]"):
        engine_of(served(folder, base_model=str(checkpoint("super"))))


@pytest.mark.parametrize("given", ["", "checkpoints/iter_02", "checkpoints/iter_02/model"])
def test_training_checkpoint_gets_the_command_that_exports_it(tmp_path, given):
    (tmp_path / "config.yaml").touch()
    for iteration in ("iter_01", "iter_02"):
        folder = tmp_path / "checkpoints" / iteration / "model"
        folder.mkdir(parents=True)
        (folder / "__0_0.distcp").touch()
    with pytest.raises(CannotServe) as refusal:
        served(tmp_path / given)
    assert refusal.value.message.endswith(
        f"export_model --checkpoint-path {tmp_path}/checkpoints/iter_02 "
        f"--config-file {tmp_path}/config.yaml -o {tmp_path}/model"
    )
