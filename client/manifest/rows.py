"""Turns a record into a row of a batch, with an id and a checked request."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, get_args

from ...spec.actions import DOMAINS, ActionMode
from ...spec.batch import BATCH_WIDE, MAX_OUTPUTS, Flags, check_fits_batch, row_id
from ...spec.controls import HINTS, input_name
from ...spec.errors import InvalidRequest
from ...spec.jsontext import brief
from ...spec.request import TRANSFER_FIELDS, JobRequest, parse_fields
from ...spec.resolve import check_without_card
from ...spec.upload import inputs_of, with_inputs
from .action_files import looks_like_actions, with_action_files
from .attachments import Attachments, with_stand_ins
from .columns import action_field_of, doubt_about, field_of, letters
from .controls import take_controls
from .records import Reading, Record, Warn
from .sweep import Sweep, fill, id_for
from .values import convert, lacks_form

# A row with one of these keys and no `prompt` is itself one of Cosmos's structured prompts.
_STRUCTURE = {
    *("subjects", "background_setting", "aesthetics", "cinematography", "temporal_caption"),
    *("scene_imagination", "comprehensive_t2i_caption"),
}
CONTENT_FIELDS = {"prompt", "negative_prompt", "seed", "metadata"}
_PART_OF_A_STRUCTURE = {"resolution", "aspect_ratio", "fps"}
_ACTION_MODES = {mode: mode for mode in get_args(ActionMode)} | {"wam": "policy"}
_with_sorted_keys = json.JSONEncoder(sort_keys=True).encode


@dataclass(slots=True)
class Row:
    id: str
    derived: bool
    """Whether the id was derived from the content, in which case an equal row has it too."""
    outputs: int
    request: dict[str, Any]
    """Each of its inputs is a path, a URL or an upload's id."""
    shape: str
    """As JSON, those fields of the request that decide whether it can run and what it costs."""
    sources: dict[str, str]
    """Where its inputs come from, by their names."""


class RowMaker:
    """Applies `flags`, which are request fields, `num_outputs` and `vary`, to each record."""

    def __init__(
        self, folder: Path, flags: Mapping[str, Any], reading: Reading, warn: Warn
    ) -> None:
        self._reading = reading
        self._set_apart = {letters(column) for column in reading.metadata_columns}
        self._media_columns: set[str] = set()
        self.untyped_columns: set[str] = set()
        """The metadata columns whose values are text only because their source has no types."""
        self._folder, self._files, self._warn = folder, Attachments(folder, warn), warn
        self._check_shape = lru_cache(1024)(self._try_shape)
        self._defaults = with_action_files(
            {
                name: convert(name, each, reading.verbatim or name == "prompt")
                for name, each in flags.items()
            }
        )
        self._outputs = self._defaults.pop("num_outputs", 1)
        self.sweep = Sweep(self._defaults.pop("vary", {}))
        self._source = self._defaults.pop("input_source", None)
        here = Attachments(Path(), warn)  # A flag's path is relative to the working folder.
        self._defaults = here.with_found_inputs(self._defaults)
        if "input" in flags:
            self._source = here.source_of(flags["input"]) or self._source
        check_fits_batch(request := self._parse(self._defaults))
        self.flags = Flags(
            defaults=_checked_fields(request, self._defaults),
            num_outputs=_checked_outputs(self._outputs),
            input_source=self._source,
        )
        """The flags in the form in which a batch remembers them."""
        self.destination = self._take_defaults("model", "pool")
        """The batch's model and pool, from the flags or else from the first row."""
        self.shared = self._take_defaults("negative_prompt")
        """Defaults that are sent once in each call, since they may be far larger than a row."""
        self._first = True

    def make(self, record: Record) -> Iterator[Row]:
        """The record's row, or under `vary` one for each combination of values."""
        cells, set_apart = self._as_told(record.cells)
        mode = _action_mode(cells)
        mode_by_default = (record.defaults | self._defaults).get("action_mode")
        own, metadata = self._sort(cells, mode or mode_by_default)
        if mode:
            own["action_mode"] = mode
        name = own.pop("id") if "id" in own else own.pop("name", None)
        if "name" in own:
            metadata["name"] = own.pop("name")
        metadata |= set_apart
        if record.untyped:
            self.untyped_columns.update(metadata)
        outputs = _checked_outputs(own.pop("num_outputs", self._outputs))
        written_input, written = own.get("input"), inputs_of(own)
        self._attach(own)
        found = {name: self._files.source_of(each) for name, each in written.items()}
        if written_input is None:
            found["input"] = self._source
        else:
            found["input"] = record.source or self._files.source_of(written_input)
        sources = {name: source for name, source in sorted(found.items()) if source}
        if isinstance(own.get("metadata", {}), dict):
            metadata = own.pop("metadata", {}) | metadata

        prompt = own.get("prompt", self._defaults.get("prompt"))
        for values in self.sweep.combinations(prompt):
            if clashing := values.keys() & metadata:
                raise InvalidRequest(f"{min(clashing)}: --vary gives this column too; rename one")
            filled = own | {"prompt": fill(prompt, values)} if values else own
            columns = metadata | values
            # The file's name is no part of a derived id, so a row may move to another file.
            kept = (
                columns | {"source_file": columns.get("source_file", record.file)}
                if record.file
                else columns
            )
            request, shape = self._check(filled, kept, record.defaults, outputs)
            if name is not None:
                yield Row(id_for(row_id(name), values), False, outputs, request, shape, sources)
                continue
            content = {key: request[key] for key in filled if key in request}
            derived = _id_from(with_inputs(content, written) | {"input": written_input}, columns)
            yield Row(derived, True, outputs, request, shape, sources)

    def _as_told(self, cells: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The cells with the prompt's column renamed, and those that were named as metadata."""
        if not (self._reading.prompt_column or self._set_apart):
            return cells, {}
        named = letters(self._reading.prompt_column or "")
        rest, set_apart = {}, {}
        for column, value in cells.items():
            if named and letters(column) == named:
                rest["prompt"] = value
            elif letters(column) not in self._set_apart and not (
                named and field_of(column) in ("prompt", "prompt_path")
            ):
                rest[column] = value
            elif value is not None:
                set_apart[column] = value
        return rest, set_apart

    def _check(
        self, own: dict[str, Any], metadata: dict[str, Any], suggested: dict[str, Any], outputs: int
    ) -> tuple[dict[str, Any], str]:
        """The whole request of a row that can run, and its shape."""
        fields = self._with_suggestions(self._with_defaults(own, metadata), suggested)
        request = self._parse(fields)
        self._check_batch_wide(request)
        if (request.seed or 0) + outputs > 2**63:
            raise InvalidRequest(f"seed: {request.seed} leaves no room for {outputs} outputs")
        checked = _checked_fields(request, fields)
        shape = json.dumps({key: checked[key] for key in checked if key not in CONTENT_FIELDS})
        if problem := self._check_shape(shape):
            raise InvalidRequest(problem)
        return checked, shape

    def _take_defaults(self, *fields: str) -> dict[str, Any]:
        return {field: self._defaults.pop(field) for field in fields if field in self._defaults}

    def _sort(
        self, cells: Mapping[str, Any], action_mode: str | None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Split a record into its request fields, which are converted, and its other columns."""
        controls, cells = take_controls(cells)
        fields: dict[str, Any] = {"controls": controls} if controls else {}
        others = {}
        structured = _is_structured(cells) and not self._reading.prompt_column
        for column, value in cells.items():
            field = field_of(column) or (action_mode and _action_field(column, value, action_mode))
            if field in TRANSFER_FIELDS and not (controls or "controls" in self._defaults):
                field = None
            if field and (form := lacks_form(field, value)):
                field = None
                if value not in (None, ""):
                    self._warn(
                        f"column {brief(column)} is only kept as metadata unless it is {form}"
                    )
            if not field or (structured and column in _PART_OF_A_STRUCTURE):
                others[column] = value
            elif value is not None and (not _is_blank(value) or field == "negative_prompt"):
                if self._reading.verbatim and field == "prompt":
                    self._warn_if_doubtful(value)
                value = convert(field, value, self._reading.verbatim)
                if fields.setdefault(field, value) is not value and fields[field] != value:
                    raise InvalidRequest(
                        f"{field}: {brief(column)} gives it another value; keep one"
                    )
        if structured:
            return fields | {"prompt": others}, {}
        for column, value in others.items():
            if doubt := doubt_about(column, bool(action_mode)):
                self._warn(doubt)
            if isinstance(value, str) and "." in value and "input" not in fields:
                self._warn_of_media(column, value)
        return fields, others

    def _warn_if_doubtful(self, prompt: object) -> None:
        """--verbatim may be meant for one row, and also let in another, such as a row of sums."""
        try:
            convert("prompt", prompt)
        except InvalidRequest:
            self._warn(f"{brief(prompt)} is taken for a prompt, because of --verbatim")

    def _warn_of_media(self, column: str, value: str) -> None:
        if column not in self._media_columns and self._files.names_media(value):
            self._media_columns.add(column)
            meant = input_name(letters(column)) if letters(column) in HINTS else "input"
            self._warn(
                f"column {brief(column)} names media such as {brief(value)}, but is only kept as "
                f"metadata, so clips do not start from them; if they should, name it {meant}"
            )

    def _attach(self, own: dict[str, Any]) -> None:
        """Replace the columns that name files, or a mode, with the fields that they stand for."""
        for column, field in ("prompt_path", "prompt"), ("negative_prompt_file", "negative_prompt"):
            if column in own:
                if own.get(field):
                    raise InvalidRequest(f"{field}: {column} gives it too; keep one")
                text = self._files.read_prompt(column, own.pop(column))
                own[field] = convert(field, text, self._reading.verbatim)
        own |= with_action_files(own, self._folder)
        if "prompt" not in own and "prompt" not in self._defaults:
            if column := self._reading.prompt_column or "":
                raise InvalidRequest(f"prompt: is missing, as the row has no {brief(column)}")
            raise InvalidRequest(
                'prompt: is missing; give it as "prompt", name its column with --prompt-column, '
                "or give all such rows one with --prompt"
            )
        if "input" in own or "controls" in own:
            own |= self._files.with_found_inputs(own)
        match mode := own.pop("model_mode", None):
            case "text2image":
                own.setdefault("num_frames", 1)
            case "video2video" if "controls" in own | self._defaults:
                pass
            case "image2video" | "video2video" if "input" not in own | self._defaults:
                raise InvalidRequest(f"model_mode: {mode} needs a file in `input` or `vision_path`")
            case _ if isinstance(mode, str) and mode in _ACTION_MODES:
                pass
            case None | "text2video" | "image2video" | "video2video":
                pass
            case _:
                raise InvalidRequest(
                    f"model_mode: {brief(mode)} is not one that reelq has; use text2video, "
                    "text2image, image2video, video2video, forward_dynamics, inverse_dynamics "
                    "or policy"
                )

    def _with_defaults(self, own: dict[str, Any], metadata: dict[str, Any]) -> dict[str, Any]:
        fields = self._defaults | own
        if "aspect_ratio" not in own and "x" in str(own.get("size")):
            fields.pop("aspect_ratio", None)  # The row's own size sets its ratio.
        if metadata and "metadata" not in own:
            fields["metadata"] = self._defaults.get("metadata", {}) | metadata
        return fields

    def _with_suggestions(
        self, fields: dict[str, Any], suggested: dict[str, Any]
    ) -> dict[str, Any]:
        """Add those of a dataset's own values that suit the row's mode and domain."""
        both = suggested | fields
        if "action" not in fields and both.get("action_mode") != "forward_dynamics":
            both.pop("action", None)
        if "action_stats" in suggested.keys() - fields.keys():
            domain = DOMAINS.get(str(both.get("domain_name")).lower())
            if domain and domain.raw:
                del both["action_stats"]
            else:
                self._warn(
                    "actions are normalised with the dataset's own statistics; if the model was "
                    "trained with others, give those as --action-stats"
                )
        return both

    def _check_batch_wide(self, request: JobRequest) -> None:
        check_fits_batch(request)
        for field, asked in ("model", request.model), ("pool", request.pool):
            if asked and self._first:
                self.destination.setdefault(field, asked)
            if asked and asked != self.destination.get(field):
                raise InvalidRequest(
                    f"{field}: {brief(asked)} is not that of the whole batch; give it as "
                    f"--{field}, and other rows a batch of their own"
                )
        self._first = False

    def _parse(self, fields: dict[str, Any]) -> JobRequest:
        return parse_fields(with_stand_ins(fields))

    def _try_shape(self, shape: str) -> str | None:
        try:
            check_without_card(self._parse(json.loads(shape)))
        except InvalidRequest as error:
            return error.message
        return None


def _checked_outputs(outputs: object) -> int:
    if type(outputs) is not int or not 1 <= outputs <= MAX_OUTPUTS:
        raise InvalidRequest(f"num_outputs: {brief(outputs)} is not from 1 to {MAX_OUTPUTS:,}")
    return outputs


def _checked_fields(request: JobRequest, fields: dict[str, Any]) -> dict[str, Any]:
    """The parsed `fields` as JSON values, with the real inputs in place of their stand-ins."""
    checked = request.model_dump(mode="json", exclude_unset=True, exclude=BATCH_WIDE)
    return with_inputs(checked, inputs_of(fields))


def _action_mode(cells: Mapping[str, Any]) -> str | None:
    """The mode that the row itself names, as `action_mode` or as NVIDIA's `model_mode`."""
    modes = {
        _ACTION_MODES.get(convert("model_mode", value))
        for column, value in cells.items()
        if (action_field_of(column) or field_of(column)) in ("action_mode", "model_mode")
        and isinstance(value, str)
    } - {None}
    if len(modes) > 1:
        raise InvalidRequest("action_mode: model_mode gives it another value; keep one")
    return modes.pop() if modes else None


def _action_field(column: str, value: object, mode: str) -> str | None:
    """NVIDIA's rows name the true actions in every mode, but only forward dynamics reads them."""
    field = action_field_of(column)
    if field == "action" and not (mode == "forward_dynamics" and looks_like_actions(value)):
        return None
    return field


def _is_blank(value: object) -> bool:
    return isinstance(value, str) and not value


def _is_structured(cells: Mapping[str, Any]) -> bool:
    return not _STRUCTURE.isdisjoint(cells) and not any(
        field_of(column) in ("prompt", "prompt_path") for column in cells
    )


def _id_from(content: dict[str, Any], metadata: dict[str, Any]) -> str:
    """Stored batches depend on this: the same row must give the same id in every version."""
    loose = {key: _loosely(value) for key, value in metadata.items() if value not in (None, "")}
    return f"row-{hashlib.sha256(_with_sorted_keys([content, loose]).encode()).hexdigest()[:16]}"


def _loosely(value: object) -> object:
    """One spelling for 24, "24.0" and "24,0", since saving a file may turn one into another."""
    if isinstance(value, dict | list):
        return value
    text = str(value).strip()
    if number := re.fullmatch(r"(-?\d+)(?:[.,](\d*?)0*)?", text):
        return f"{number[1]}.{number[2] or ''}"
    return text.lower() if text.lower() in ("true", "false") else text
