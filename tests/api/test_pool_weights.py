"""A pool's adapters and default negative prompt, as requests, batches and bindings see them."""

import json

import pytest
import torch
from safetensors.torch import save_file

from reelq.api.v1.fields import Translation
from reelq.api.v1.models import list_models
from reelq.client import Manifest
from reelq.jobs.batches.service import BatchService
from reelq.jobs.queue.recipes import recipe_of
from reelq.spec.batch import NewBatch, NewRows
from reelq.spec.binding import binding_of
from reelq.spec.card import Adapter
from reelq.spec.errors import CannotServe, InvalidRequest
from reelq.spec.job import Tenant
from support.commands import runner
from support.engines import recipe_for
from support.queues import TINY


def card(negative_prompt="", **contents):
    adapters = (
        Adapter(name=name, sha256=digit * 64, parameters=1, path="/private/place")
        for name, digit in contents.items()
    )
    return TINY.model_copy(update={"adapters": tuple(adapters), "negative_prompt": negative_prompt})


def add_rows(queue, name, *rows, **defaults):
    batches = BatchService(queue.service)
    batches.open("default", NewBatch(name=name))
    rows = [{"id": index, "prompt": "A robot"} | row for index, row in enumerate(rows)]
    return batches.add_rows(Tenant(), name, NewRows(rows=rows, defaults=defaults))


def next_recipe(queue, replica):
    return recipe_of(queue.db, queue.service.texts, queue.claim(replica))


@pytest.mark.parametrize("database", ["sqlite"])
def test_request_names_an_adapter_of_its_pool_and_never_a_path(queue):
    early = queue.submit(lora={"name": "arm", "scale": 0.5})  # No worker has started yet.
    replica = queue.join(card=card(arm="a"))
    next_recipe(queue, replica)
    made_with = queue.get(early.id).provenance.request["lora"]
    assert made_with == {"name": "arm", "scale": 0.5, "sha256": "a" * 64}
    assert list_models(None, queue.service).data[0].adapters == ["arm"]
    assert "/private" not in queue.sql("SELECT card FROM pools")[0].card
    queue.service.router.cards()
    for lora, words in (
        ({"name": "road"}, "use one of arm"),
        ({"name": "../arm"}, "lora.name"),
        ({"name": "arm", "path": "/tmp/a"}, "only a worker's --lora"),
    ):
        with pytest.raises(InvalidRequest, match=words):
            queue.submit(lora=lora)
    with pytest.raises(CannotServe, match=r"adapter arm \(contents aaaa.*arm \(contents bbbb"):
        queue.join("other", card=card(arm="b"))


def test_batch_is_held_only_when_an_adapter_that_it_uses_changes(queue):
    queue.join(card=card(arm="a", road="b"))
    add_rows(queue, "arms", {"lora": {"name": "arm"}})
    add_rows(queue, "plain", {})

    def may_run(**contents):
        queue.join(card=card(**contents), rebind=True)
        return {lane.batch for lane in queue.sql("SELECT batch FROM lanes WHERE open")}

    assert may_run(arm="a", road="c", new="d") == {"arms", "plain"}
    assert may_run(arm="e") == may_run() == {"plain"}
    warnings = BatchService(queue.service).get("default", "arms").warnings
    assert any("adapter arm (contents aaaa" in warning for warning in warnings)
    assert may_run(arm="a") == {"arms", "plain"}
    assert may_run(arm="a", negative_prompt="blurry") == set()


def test_pool_without_extras_keeps_the_binding_of_release_1():
    assert binding_of(card()) == '["random:tiny", null, "off"]'


def test_default_negative_prompt_yields_to_any_of_the_requests_own():
    cases = [{}, {"negative_prompt": "dark"}, {"negative_prompt": ""}]
    made = [recipe_for(card("blurry"), **fields).negative_prompt for fields in cases]
    assert made == ["blurry", "dark", ""]


@pytest.mark.parametrize("database", ["sqlite"])
def test_batch_can_turn_the_default_negative_prompt_off(queue):
    replica = queue.join(card=card("blurry"))
    add_rows(queue, "b", {})
    assert next_recipe(queue, replica).negative_prompt == "blurry"
    assert add_rows(queue, "b", {}, negative_prompt="").changed == 1
    assert next_recipe(queue, replica).negative_prompt == ""


@pytest.mark.parametrize(
    "lora",
    [
        {"name": "arm", "path": "/models/arm", "scale": 0.5},
        {"lora_name": "arm", "local_path": "/models/arm", "lora_scale": 0.5},
    ],
)
def test_vllm_omnis_field_goes_by_the_name(lora):
    translation = Translation({"prompt": "A robot", "lora": json.dumps(lora)}, image=False)
    assert translation.request.lora.model_dump() == {"name": "arm", "scale": 0.5}
    assert "path has no effect" in translation.warnings[0]


@pytest.mark.slow
def test_generate_loads_an_adapter_and_a_default_negative_prompt(tmp_path, monkeypatch, capsys):
    reelq, layer = runner("", monkeypatch, capsys, tmp_path), "layers.0.self_attn.to_add_out"
    factors = {"lora_A": torch.ones(2, 128), "lora_B": torch.ones(64, 2)}
    save_file(
        {f"{layer}.{name}.weight": factor for name, factor in factors.items()}, "a.safetensors"
    )
    (tmp_path / "negative.json").write_text('{\n  "look": "blurry"\n}')
    flags = "--lora arm=a.safetensors --lora-scale 0.5 --default-negative-prompt-file negative.json"
    done = reelq("generate", "A robot", "--model=random:tiny", "--json", *flags.split())
    recipe = json.loads(done.out)["provenance"]["request"]
    assert (recipe["lora"]["name"], recipe["lora"]["scale"]) == ("arm", 0.5)
    assert recipe["negative_prompt"] == '{"look": "blurry"}'
    assert "should be NAME=PATH" in reelq("serve", "demo", "--lora=a.safetensors", status=1).err


def test_a_column_named_lora_takes_a_name_or_the_fields_own_form(tmp_path):
    lines = ["prompt,lora", 'A car,"{""name"": ""arm""}"', "A bus,v2", "A van,"]
    path = tmp_path / "rows.csv"
    path.write_text("\n".join(lines))
    with Manifest(path) as manifest:
        adapters = [row.get("lora") for row in manifest.requests()]
        assert adapters == [{"name": "arm"}, {"name": "v2"}, None] and not manifest.warnings
