"""Merges the flags of a submission with those that its batch remembers, and checks them.

Flags are given as the keywords of `Manifest`, and a batch stores them as `Flags`.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...spec.batch import BATCH_WIDE, MAX_OUTPUTS, Flags, Reading, check_fits_batch
from ...spec.errors import InvalidRequest
from ...spec.jsontext import brief
from ...spec.request import JobRequest, parse_fields
from ...spec.upload import inputs_of, with_inputs
from .action_files import with_action_files
from .files import Files, with_stand_ins
from .sweep import Sweep
from .values import convert
from .views import read_views

DATASET_STATS = "dataset"
"""The `action_stats` that stands for those of the LeRobot dataset which is submitted."""
_READING_KEYWORDS = Reading.model_fields.keys() - {"dataset_stats", "cameras"}


def merge(
    given: Mapping[str, Any], remembered: Flags | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return all keywords that apply, and those of them that only the batch has given."""
    if remembered is None:
        return dict(given), {}
    earlier = as_keywords(remembered)
    inherited = {name: value for name, value in earlier.items() if name not in given}
    merged = inherited | dict(given)
    if "input" in inherited:
        merged["input_source"] = remembered.input_source
    # Each name to vary, and each column of metadata or of attachments, counts as a flag of its own.
    vary = given.get("vary", {})
    other_names = {name: values for name, values in remembered.vary.items() if name not in vary}
    if other_names:
        inherited["vary"] = other_names
        merged["vary"] = other_names | vary
    for flag in "metadata_columns", "attach":
        columns = given.get(flag, [])
        other_columns = [name for name in earlier.get(flag, []) if name not in columns]
        if other_columns:
            inherited[flag] = other_columns
            merged[flag] = other_columns + columns
    return merged, inherited


def as_keywords(flags: Flags) -> dict[str, Any]:
    """Return the keywords of a `Manifest` that give these flags."""
    keywords = flags.defaults | flags.model_dump(
        exclude_defaults=True, include={"num_outputs", "vary"}
    )
    reading = flags.reading or Reading()
    if reading.dataset_stats:
        keywords["action_stats"] = DATASET_STATS
    if reading.cameras:
        keywords["camera"] = reading.cameras
    return keywords | reading.model_dump(exclude_defaults=True, include=_READING_KEYWORDS)


def check(keywords: Mapping[str, Any]) -> Flags:
    """Check the keywords, and return them as flags with absolute paths and no model or pool."""
    fields = dict(keywords)
    reading = {name: fields.pop(name) for name in _READING_KEYWORDS & fields.keys()}
    if isinstance(fields.get("action_stats"), str) and fields["action_stats"] == DATASET_STATS:
        del fields["action_stats"]
        reading["dataset_stats"] = True
    if isinstance(reading.get("camera"), list):
        reading["cameras"] = reading.pop("camera")
    if "encoding" in reading:
        _check_encoding(reading["encoding"])
    outputs = checked_outputs(convert("num_outputs", fields.pop("num_outputs", 1)))
    vary = Sweep(fields.pop("vary", {})).values
    source = fields.pop("input_source", None)
    for name, value in fields.items():
        # A prompt that was typed as a flag is no spreadsheet's mistake.
        verbatim = name == "prompt" or reading.get("verbatim", False)
        fields[name] = convert(name, value, verbatim)
    here = Files(Path())  # A flag's path is relative to the working folder.
    if "views" in fields:
        fields["views"] = read_views(fields["views"], here, verbatim=True)
    found = here.with_found_inputs(with_action_files(fields))
    if "input" in fields:
        source = here.source_of(fields["input"]) or source
    request = parse_fields(with_stand_ins(found))
    check_fits_batch(request)
    return Flags(
        defaults=as_sent(request, found),
        num_outputs=outputs,
        vary=vary,
        input_source=source,
        reading=Reading(**reading),
    )


def as_sent(request: JobRequest, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return a checked request as JSON values, with the files of `fields` for its stand-ins."""
    checked = request.model_dump(mode="json", exclude_unset=True, exclude=BATCH_WIDE)
    return with_inputs(checked, inputs_of(fields))


def checked_outputs(outputs: object) -> int:
    # pandas makes floats of a column with gaps.
    if isinstance(outputs, float) and outputs.is_integer():
        outputs = int(outputs)
    if type(outputs) is not int or not 1 <= outputs <= MAX_OUTPUTS:
        raise InvalidRequest(f"num_outputs: {brief(outputs)} is not from 1 to {MAX_OUTPUTS:,}")
    return outputs


def _check_encoding(encoding: str) -> None:
    try:
        "".encode(encoding)
    except (LookupError, ValueError):
        raise InvalidRequest(f"encoding: {brief(encoding)} is unknown; try cp1252") from None
