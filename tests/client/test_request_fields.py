"""Flags, tables and remaking follow from the request's fields. These tests fail if one is missed.

The keywords of `Client.submit` are held to the fields in test_client_inputs.py.
"""

import inspect
import shlex
from datetime import datetime

import pytest
import typer
from typer.testing import CliRunner

from reelq.cli.flags.request import as_flags, with_request_flags
from reelq.client import Manifest
from reelq.client.manifest.forms import FORMS, Form, form_of
from reelq.client.manifest.values import convert
from reelq.client.remake import Original
from reelq.spec.job import Provenance
from reelq.spec.recipe import Recipe
from reelq.spec.request import JobRequest, fields_with
from reelq.spec.traits import Trait

VALUES = {
    Form.TEXT: "text",
    Form.KEYWORD: "word",
    Form.INTEGER: 3,
    Form.DECIMAL: 0.5,
    Form.SWITCH: True,
    Form.INTERVAL: (1.5, 2.5),
    Form.INTEGERS: [1, 2],
    Form.DECIMALS: [0.5, 1.5],
    Form.JSON: {"a": 1},
}
CELLS = {
    Form.INTEGER: ("3.0", 3),
    Form.DECIMAL: ("0,5", 0.5),
    Form.SWITCH: ("WAHR", True),
    Form.INTERVAL: ("[1.5; 2.5]", (1.5, 2.5)),
    Form.INTEGERS: ("1 2", (1, 2)),
    Form.DECIMALS: ("0.5, 1.5", (0.5, 1.5)),
}


def fields_from(flags):
    app, seen = typer.Typer(), []
    app.command()(with_request_flags(lambda fields: seen.append(fields)))
    result = CliRunner().invoke(app, shlex.split(flags), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return seen[0]


def test_each_field_is_printed_as_flags_that_give_it_back():
    skipped = fields_with(Trait.NO_REQUEST_FLAG) + fields_with(Trait.READ_FROM_FILE)
    fields = {name: VALUES[form] for name, form in FORMS.items() if name not in skipped}
    fields["lora"] = {"name": "mine", "scale": 0.5}
    fields["controls"] = {"depth": {"input": "a.mp4", "weight": "2"}}
    assert fields_from(as_flags(fields)) == fields


def test_a_views_caption_may_have_commas():
    flags = "--view front=a=1.mp4 --view 'rear=b.mp4,input=b.png,prompt=A bus, then=a car'"
    assert fields_from(flags)["views"] == [
        {"camera": "front", "control": "a=1.mp4"},
        {"camera": "rear", "control": "b.mp4", "input": "b.png", "prompt": "A bus, then=a car"},
    ]


def test_a_switch_that_a_mode_turns_on_can_be_turned_off():
    fields = dict.fromkeys(fields_with(Trait.ON_IN_SOME_MODES), False)
    assert fields and fields_from(as_flags(fields)) == fields


def test_the_path_of_a_field_that_is_read_from_a_file_is_passed_on():
    fields = dict.fromkeys(fields_with(Trait.READ_FROM_FILE), "a.json")
    assert fields and fields_from(as_flags(fields)) == fields
    assert {name: convert(name, path) for name, path in fields.items()} == fields


def test_each_number_and_switch_is_read_as_a_spreadsheet_writes_it():
    for name, form in FORMS.items():
        if form in CELLS:
            cell, value = CELLS[form]
            assert convert(name, cell) == value, name


def test_a_type_that_no_flag_can_have_is_refused():
    with pytest.raises(TypeError, match="no form"):
        form_of(datetime | None)


def test_no_option_of_a_manifest_hides_a_field():
    assert not inspect.signature(Manifest).parameters.keys() & JobRequest.model_fields.keys()


def test_remaking_asks_for_each_resolved_value():
    """A field that the recipe holds under its own name needs `Trait.SAMPLING`, or a reason."""
    in_both = JobRequest.model_fields.keys() & Recipe.model_fields.keys()
    assert in_both >= set(fields_with(Trait.SAMPLING))
    recipe = dict.fromkeys(Recipe.model_fields, "video_1") | {"release": 1}
    original = Original({}, Provenance.model_construct(request=recipe), sha256="", sources={})
    # The submitted request has the adapter and the views, and guardrails are the pool's policy.
    assert in_both - original.request().keys() == {"lora", "views", "guardrails"}
