"""Turns a record into rows of a batch, each with an id and a checked request."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ...spec.batch import Flags, check_fits_batch, row_id, shape_of, with_labels_kept
from ...spec.errors import InvalidRequest
from ...spec.jsontext import brief
from ...spec.multiview import fields_of_multiview, has_view_inputs, without_idle_fields
from ...spec.request import JobRequest, parse_fields, without_unused_actions
from ...spec.resolve import check_without_card
from ...spec.upload import inputs_of, with_inputs
from .action_files import with_action_files
from .columns import ColumnMap, metadata_flags
from .files import Files, with_stand_ins
from .flags import as_sent, checked_outputs
from .names import CONTROLS
from .records import Record, Warn
from .sweep import Sweep, id_for
from .values import action_mode_of, control_in, convert
from .views import filled_prompts, prompts_of, read_views

_MAX_CACHED_SHAPES = 1024
_with_sorted_keys = json.JSONEncoder(sort_keys=True).encode


@dataclass(frozen=True, slots=True)
class CheckedRow:
    """A row whose request is valid, as far as that can be known without a server."""

    id: str
    id_is_derived: bool
    """Whether the id was derived from the content, in which case an equal row has it too."""
    outputs: int
    request: dict[str, Any]
    """Each of its inputs is a path, a URL or an upload's id."""
    mode: str
    """What kind of job it is, such as "transfer"."""
    sources: dict[str, str]
    """Where its inputs come from, by their names."""
    attachments: dict[str, str]
    """The path of each file or folder that travels with it, by its column."""
    group: str | None
    """What it shares with the other cameras of its episode and look."""


@dataclass(frozen=True)
class TableSettings:
    """What applies to all rows of a table."""

    flags: Flags
    destination: Mapping[str, str]
    """The model and the pool, if flags name them."""
    release: int
    """The release whose defaults the rows' batch keeps."""


class RowMaker:
    """Applies a table's column map and flags to each of its records."""

    def __init__(
        self, columns: ColumnMap, settings: TableSettings, files: Files, warn: Warn
    ) -> None:
        flags = settings.flags
        self._flags, self._release = flags, settings.release
        self._columns, self._files, self._warn = columns, files, warn
        self._verbatim = bool(flags.reading and flags.reading.verbatim)
        # A negative prompt may be far larger than a row, so it is sent once in each call.
        self._defaults = dict(flags.defaults)
        self._defaults.pop("negative_prompt", None)
        self._checked_shapes: set[str] = set()
        self._is_first = True
        self.sweep = Sweep(flags.vary)
        self.destination = dict(settings.destination)
        """The batch's model and pool, from the flags or else from the first row."""

    def rows_of(self, record: Record) -> Iterator[CheckedRow]:
        """Yield the record's row, or under `vary` one for each combination of values."""
        try:
            yield from self._rows_of(record)
        except InvalidRequest as error:
            raise InvalidRequest(
                error.message + self._metadata_hint(record, error.message)
            ) from None

    def _rows_of(self, record: Record) -> Iterator[CheckedRow]:
        own, metadata = self._split(record)
        if "id" in own and "name" in own:
            metadata["name"] = own.pop("name")
        name = own.pop("id", own.pop("name", None))
        outputs = checked_outputs(own.pop("num_outputs", self._flags.num_outputs))
        if isinstance(own.get("metadata"), dict):
            metadata = own.pop("metadata") | metadata
        own = self._with_views(own)
        written = inputs_of(own)
        own = self._with_mode(self._with_files(own))
        sources = self._sources(record, written)
        attachments = self._attachments(record)

        unfilled = self._defaults | own
        for values in self.sweep.combinations(prompts_of(unfilled)):
            if clashing := values.keys() & metadata:
                raise InvalidRequest(f"{min(clashing)}: --vary gives this column too; rename one")
            texts = record.placeholders | values
            filled = own | filled_prompts(unfilled, texts) if texts else own
            columns = metadata | values
            kept = {
                key: value for key, value in columns.items() if key not in self._columns.attached
            }
            if record.file:  # It is no part of a derived id, so a row may move to another file.
                kept.setdefault("source_file", record.file)
            fields = _with_suggested(self._with_defaults(filled, kept), record.suggested)
            if attachments:
                fields = with_labels_kept(fields)
            checked = self._check(fields, outputs)
            request, mode = as_sent(checked, fields), _mode_of(checked)
            if name is None:
                full_id = _id_from(_content_of(request, filled, written), columns)
            else:
                full_id = id_for(row_id(name), values)
            yield CheckedRow(
                id=full_id,
                id_is_derived=name is None,
                outputs=outputs,
                request=request,
                mode=mode,
                sources=sources,
                attachments=attachments,
                group=id_for(record.group, values) if record.group else None,
            )

    def _attachments(self, record: Record) -> dict[str, str]:
        found = dict(record.attachments)
        for column in self._columns.attached:
            written = record.cells.get(column)
            if written not in (None, ""):
                found[column] = self._files.find_attachment(column, written)
        return found

    def _split(self, record: Record) -> tuple[dict[str, Any], dict[str, Any]]:
        """Split the cells into request fields, which are converted, and metadata."""
        fields: dict[str, Any] = {}
        controls: dict[str, Any] = {}
        metadata, mode = {}, self._action_mode(record)
        for column, value in record.cells.items():
            name = self._columns.fields.get(column)
            # NVIDIA's rows name the true actions in every mode, but only one mode reads them.
            if name is None or (name == "action" and mode not in (None, "forward_dynamics")):
                metadata[column] = value
            elif value is None or (value == "" and name != "negative_prompt"):
                continue
            elif name in CONTROLS or name == "controls":
                for kind, control in control_in(name, value).items():
                    if kind in controls:
                        raise InvalidRequest(f"{brief(column)} gives {kind} again; keep one")
                    controls[kind] = control
            else:
                if name == "prompt" and self._verbatim:
                    self._warn_if_doubtful(value)
                value = convert(name, value, self._verbatim)
                if name not in fields:
                    fields[name] = value
                elif fields[name] != value:
                    raise InvalidRequest(
                        f"{name}: {brief(column)} gives it another value; keep one"
                    )
        if controls:
            fields["controls"] = controls
        return fields, metadata

    def _action_mode(self, record: Record) -> str | None:
        for column, value in record.cells.items():
            if self._columns.fields.get(column) not in ("action_mode", "model_mode"):
                continue
            if mode := action_mode_of(value):
                return mode
        return (record.suggested | self._defaults).get("action_mode")

    def _warn_if_doubtful(self, prompt: object) -> None:
        """Warn of a prompt that only --verbatim lets in, which may be meant for another row."""
        try:
            convert("prompt", prompt)
        except InvalidRequest:
            self._warn(f"{brief(prompt)} is taken for a prompt, because of --verbatim")

    def _with_views(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Put NVIDIA's `multiview` into our fields, and read the views' captions."""
        fields, first_chunk_only = dict(fields), False
        if "multiview" in fields:
            multiview = fields.pop("multiview")
            for key, value in fields_of_multiview(multiview).items():
                name = "size" if key == "resolution" else key
                converted = convert(name, value)
                if fields.setdefault(name, converted) != converted:
                    raise InvalidRequest(f"{name}: multiview gives it another value; keep one")
            first_chunk_only = bool(multiview.get("use_first_chunk_only"))
        if "views" in fields:
            views = read_views(fields["views"], self._files, self._verbatim, first_chunk_only)
            fields = without_idle_fields(fields | {"views": views})
        return fields

    def _with_files(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Read the files that hold prompts and actions, and find those that are inputs."""
        fields = dict(fields)
        for column, name in ("prompt_path", "prompt"), ("negative_prompt_file", "negative_prompt"):
            if column in fields:
                if fields.get(name):
                    raise InvalidRequest(f"{name}: {column} gives it too; keep one")
                text = self._files.read_prompt(column, fields.pop(column))
                fields[name] = convert(name, text, self._verbatim)
        if "prompt" not in fields and "prompt" not in self._defaults:
            if "views" not in fields and "views" not in self._defaults:
                raise InvalidRequest(
                    'prompt: is missing; give it as "prompt", name its column with '
                    "--prompt-column, or give all such rows one with --prompt"
                )
            fields["prompt"] = ""
        return self._files.with_found_inputs(with_action_files(fields, self._files.folder))

    def _with_mode(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Replace NVIDIA's `model_mode` with the fields that it stands for."""
        fields = dict(fields)
        mode = fields.pop("model_mode", None)
        given = fields.keys() | self._defaults.keys()
        if has_view_inputs(self._defaults | fields):
            given.add("input")
        if action_mode := action_mode_of(mode):
            if fields.setdefault("action_mode", action_mode) != action_mode:
                raise InvalidRequest("action_mode: model_mode gives it another value; keep one")
        elif mode == "text2image":
            fields.setdefault("num_frames", 1)
        elif mode in ("image2video", "video2video"):
            if "input" not in given and (
                mode == "image2video" or not given & {"controls", "views"}
            ):
                raise InvalidRequest(f"model_mode: {mode} needs a file in `input` or `vision_path`")
        elif mode not in (None, "text2video"):
            raise InvalidRequest(
                f"model_mode: {brief(mode)} is not one that reelq has; use text2video, text2image, "
                "image2video, video2video, forward_dynamics, inverse_dynamics or policy"
            )
        return fields

    def _sources(self, record: Record, written: Mapping[str, str]) -> dict[str, str]:
        found = {name: self._files.source_of(path) for name, path in written.items()}
        if "input" not in written:
            found["input"] = self._flags.input_source
        elif record.source:
            found["input"] = record.source
        return {name: source for name, source in sorted(found.items()) if source}

    def _with_defaults(self, own: dict[str, Any], metadata: dict[str, Any]) -> dict[str, Any]:
        fields = self._defaults | own
        if "aspect_ratio" not in own and "x" in str(own.get("size")):
            fields.pop("aspect_ratio", None)  # The row's own size sets its ratio.
        if "controls" in own:
            fields["controls"] = _merged(self._defaults.get("controls", {}), own["controls"])
        if metadata and "metadata" not in own:
            fields["metadata"] = self._defaults.get("metadata", {}) | metadata
        return fields

    def _check(self, fields: dict[str, Any], outputs: int) -> JobRequest:
        """Refuse a request that no model could run in this batch."""
        with_ids = with_stand_ins(fields)
        request = parse_fields(with_ids)
        check_fits_batch(request)
        for name, asked in ("model", request.model), ("pool", request.pool):
            if asked and self._is_first:
                self.destination.setdefault(name, asked)
            if asked and asked != self.destination.get(name):
                raise InvalidRequest(
                    f"{name}: {brief(asked)} is not that of the whole batch; give it as "
                    f"--{name}, and other rows a batch of their own"
                )
        self._is_first = False
        if (request.seed or 0) + outputs > 2**63:
            raise InvalidRequest(f"seed: {request.seed} leaves no room for {outputs} outputs")
        shape = shape_of(with_ids)
        if shape not in self._checked_shapes:
            check_without_card(request.stored_by(self._release))
            if len(self._checked_shapes) < _MAX_CACHED_SHAPES and not request.action:
                self._checked_shapes.add(shape)
        return request

    def _metadata_hint(self, record: Record, message: str) -> str:
        """Name the flag that makes a column metadata, if the message is about its field."""
        about = re.match(r"controls\.(\w+)|\w+", message)
        if about is None:
            return ""
        names = {about[0], f"control_{about[1]}"} - {"prompt", "id", "views", "multiview"}
        columns = [column for column in record.cells if self._columns.fields.get(column) in names]
        if not columns:
            return ""
        return f". If the column is data of your own, pass {metadata_flags(columns)}"


def _merged(flagged: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Add the flags' controls to a row's. One of its own without a format takes the flag's."""
    controls = flagged | own
    for kind in flagged.keys() & own.keys():
        if "format" not in own[kind]:
            shared = {
                key: flagged[kind][key] for key in ("format", "range") if key in flagged[kind]
            }
            controls[kind] = shared | own[kind]
    return controls


def _with_suggested(fields: dict[str, Any], suggested: dict[str, Any]) -> dict[str, Any]:
    """Add those of a dataset's own values that suit the row's mode."""
    both = suggested | fields
    if "action" not in fields and both.get("action_mode") != "forward_dynamics":
        both.pop("action", None)
    return without_unused_actions(both)


def _mode_of(request: JobRequest) -> str:
    if request.action_mode:
        return request.action_mode.replace("_", " ")
    if request.views:
        return "multi-camera"
    if request.controls:
        return "transfer"
    if request.input:
        return "continuation" if request.continues_video else "image-to-video"
    return "text-to-image" if request.num_frames == 1 else "text-to-video"


def _content_of(
    request: dict[str, Any], own: dict[str, Any], written: Mapping[str, str]
) -> dict[str, Any]:
    """Return the part of a request that the row itself gives, with its files as it names them."""
    content = {name: request[name] for name in own if name in request}
    if "controls" in content:
        content["controls"] = {kind: content["controls"][kind] for kind in own["controls"]}
    return with_inputs(content, written) | {"input": written.get("input")}


def _id_from(content: dict[str, Any], metadata: dict[str, Any]) -> str:
    """Derive a row's id from its content. Stored batches depend on this, so it must not change."""
    loose = {key: _loosely(value) for key, value in metadata.items() if value not in (None, "")}
    digest = hashlib.sha256(_with_sorted_keys([content, loose]).encode()).hexdigest()
    return f"row-{digest[:16]}"


def _loosely(value: object) -> object:
    """Give 24, "24.0" and "24,0" one spelling, since saving a file may turn one into another."""
    if isinstance(value, dict | list):
        return value
    text = str(value).strip()
    if number := re.fullmatch(r"(-?\d+)(?:[.,](\d*?)0*)?", text):
        return f"{number[1]}.{number[2] or ''}"
    return text.lower() if text.lower() in ("true", "false") else text
