"""Decides once, for a whole table, which columns are request fields and which are metadata.

A column whose meaning is clear is taken. One that could be meant either way is refused.
"""

import difflib
import re
import shlex
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ...spec.batch import Reading
from ...spec.controls import input_name
from ...spec.errors import InvalidRequest
from ...spec.jsontext import brief
from ...spec.request import nearest_field
from .action_files import looks_like_actions
from .files import Files
from .names import CONTROLS, FIELDS, FOR_ACTIONS, FOR_VIEWS, KINDS, letters, spelling
from .records import Record
from .tables import no_header
from .values import action_mode_of
from .views import looks_like_views

# A row with one of these keys and no `prompt` is itself one of Cosmos's structured prompts.
_STRUCTURED_PROMPT_KEYS = {
    "subjects",
    "background_setting",
    "aesthetics",
    "cinematography",
    "temporal_caption",
    "scene_imagination",
    "comprehensive_t2i_caption",
}
_ALSO_IN_STRUCTURED_PROMPTS = {"resolution", "aspect_ratio", "fps"}
_PROMPTS = ("prompt", "prompt_path")
_NVIDIA_ONLY = re.compile(
    r"autoregressive|normalize_cfg|sigma_max|negative_prompt_keep_metadata"
    r"|max_frames|output_fps|show_(input|control_condition)|share_vision_temporal_positions"
    r"|(inverse_)?(duration|resolution)_template|(image|video)_save_quality"
)
_NAMES_SHOWN = 12
_RECORDS_SEARCHED_FOR_LABELS = 100


class UnclearColumns(InvalidRequest):
    """A column may be meant as a field or as metadata, and the clips depend on which."""

    code = "unclear_columns"


@dataclass(frozen=True)
class ColumnMap:
    """Which of a table's columns are request fields, and which are metadata."""

    fields: Mapping[str, str]
    """The field that each column sets. A control's is its input's name, such as `control_seg`."""
    metadata: tuple[str, ...]
    attached: tuple[str, ...]
    """The columns whose files travel with the row. One of them may be a field too."""

    def __str__(self) -> str:
        fields = [
            column if letters(column) == letters(name) else f"{column} as {name}"
            for column, name in self.fields.items()
        ]
        groups = {"Fields": fields, "Attached": self.attached, "Metadata": self.metadata}
        return " ".join(f"{title}: {_listed(names)}." for title, names in groups.items() if names)

    def warnings(self) -> Iterator[str]:
        for column in filter(_NVIDIA_ONLY.fullmatch, self.metadata):
            name = brief(column)
            yield f"column {name} is a setting that reelq lacks; it is only kept as metadata"


@dataclass
class _Evidence:
    """What a column's values show about it."""

    has_values: bool = False
    file: str | None = None
    """A value that is written like the path of a video or an array, or is a folder's."""
    media: str | None = None
    """A value that names an image, video or array that exists."""
    labels: str | None = None
    """A value that names a file of labels, or a folder of them."""
    has_objects: bool = False
    has_actions: bool = False
    has_views: bool = False


@dataclass
class Survey:
    """Collects evidence from every record, and then decides what the columns are."""

    reading: Reading
    files: Files
    _columns: dict[str, _Evidence] = field(default_factory=dict)
    _has_action_mode: bool = False
    _is_table: bool = False
    _records: int = 0

    def add(self, record: Record) -> None:
        self._records += 1
        if record.untyped:
            self._is_table = True
        if "action_mode" in record.suggested:
            self._has_action_mode = True
        for column, value in record.cells.items():
            if column not in self._columns:
                self._columns[column] = _Evidence()
            evidence, name = self._columns[column], spelling(column)
            if value is None or value == "":
                continue
            evidence.has_values = True
            if name in ("action_mode", "model_mode") and not self._is_forced_metadata(column):
                if action_mode_of(value):
                    self._has_action_mode = True
            elif name in ("action", "action_path", "state"):
                evidence.has_actions = evidence.has_actions or looks_like_actions(value)
            elif name in ("views", "multiview") and (evidence.has_views or looks_like_views(value)):
                evidence.has_views = True
            elif name not in FIELDS:
                self._examine(column, value, evidence)
                if self._records <= _RECORDS_SEARCHED_FOR_LABELS and name in ("", *FOR_VIEWS):
                    self._look_for_labels(value, record, evidence)

    def decide(self, defaults: Mapping[str, Any]) -> ColumnMap:
        """Return the map for a table whose rows get the `defaults` from flags."""
        has_actions = self._has_action_mode or "action_mode" in defaults
        found = {column: self._field_of(column, has_actions) for column in self._columns}
        # NVIDIA's transfer samples have their input under this name.
        if "controls" in defaults or set(found.values()) & {"controls", *CONTROLS}:
            for column in found:
                if spelling(column) == "video_path" and not self._is_forced_metadata(column):
                    found[column] = "input"
        has_views = "views" in defaults or not {"views", "multiview"}.isdisjoint(found.values())
        fields = {
            column: name
            for column, name in found.items()
            if name and (has_views or name != "lidar")
        }
        attached = self._attached()
        metadata = [column for column in found if column not in fields and column not in attached]
        follows_files = {"input", "controls", *CONTROLS, *FOR_VIEWS} & {*defaults, *fields.values()}
        doubts = {}
        for column in metadata:
            if self._is_forced_metadata(column):
                continue
            if doubt := self._doubt(column, has_actions, bool(follows_files)):
                doubts[column] = doubt
        if doubts:
            raise UnclearColumns(
                f"{' '.join(doubts.values())} Rename such a column, or keep it as metadata with "
                + metadata_flags(doubts)
            )
        has_prompt = "prompt" in defaults or any(name in _PROMPTS for name in fields.values())
        if self._is_table and not (has_prompt or has_views):
            raise no_header(self.reading)
        return ColumnMap(fields, tuple(metadata), tuple(attached))

    def _attached(self) -> list[str]:
        """Return the columns that `attach` names, and refuse a name that none has."""
        known = set(map(letters, self._columns))
        for name in self.reading.attach:
            if letters(name) not in known:
                raise InvalidRequest(
                    f"attach: there is no column {brief(name)}, only {_listed(self._columns)}"
                )
        wanted = set(map(letters, self.reading.attach))
        return [column for column in self._columns if letters(column) in wanted]

    def _look_for_labels(self, value: object, record: Record, evidence: _Evidence) -> None:
        if not isinstance(value, str) or evidence.labels or evidence.media:
            return
        if self.files.names_labels(value):
            evidence.labels = value
        # A scene's name may also be that of the folder which is its input.
        elif list(record.cells.values()).count(value) == 1:
            member = self.files.sample_of_folder(value)
            if member and self.files.names_labels(f"{value}/{member}"):
                evidence.labels = value
            elif member and self.files.names_media(f"{value}/{member}"):
                evidence.media = value

    def _examine(self, column: str, value: object, evidence: _Evidence) -> None:
        if isinstance(value, dict) or (isinstance(value, str) and value.startswith("{")):
            evidence.has_objects = True
        elif isinstance(value, str):
            if not evidence.file and _may_be_a_control(column) and self.files.is_path(value):
                evidence.file = value
            if not evidence.media and "." in value and self.files.names_media(value):
                evidence.media = value

    def _field_of(self, column: str, has_actions: bool) -> str | None:
        """Return the field that a column sets, or None if it is metadata."""
        name, evidence = spelling(column), self._columns[column]
        if self.reading.prompt_column and letters(column) == letters(self.reading.prompt_column):
            return "prompt"
        if self._is_forced_metadata(column):
            return None
        if name in CONTROLS:
            return input_name(CONTROLS[name])
        if name in KINDS:  # Datasets often have labels with these names, such as `depth: 3`.
            return input_name(KINDS[name]) if evidence.file or evidence.has_objects else None
        if name in ("action", "action_path"):  # This too may be a label, such as "pick up".
            return "action" if evidence.has_actions else None
        if name in FOR_VIEWS:
            is_field = evidence.has_objects if name == "lidar" else evidence.has_views
            return name if is_field else None
        if name in FOR_ACTIONS:
            is_field = has_actions and (name != "state" or evidence.has_actions)
            return FOR_ACTIONS[name] if is_field else None
        return FIELDS.get(name)

    def _is_forced_metadata(self, column: str) -> bool:
        """Whether a flag makes it metadata. `--prompt-column` does that to a column `prompt`."""
        if self.reading.prompt_column and spelling(column) in _PROMPTS:
            return True
        return letters(column) in map(letters, self.reading.metadata_columns)

    def _doubt(self, column: str, has_actions: bool, follows_files: bool) -> str | None:
        """Say why a column that is no field may yet be meant as one, if it may."""
        evidence = self._columns[column]
        attach = shlex.join(["--attach", column])
        if evidence.labels and follows_files:
            return (
                f"Column {brief(column)} names files such as {brief(evidence.labels)}, which no "
                f"export would have; put them beside the clips with {attach}."
            )
        if example := evidence.file or evidence.media:
            meant = _nearest_control(column) if evidence.file else "input"
            return (
                f"Column {brief(column)} names files such as {brief(example)}, which no clip would "
                f"use; did you mean {meant}? If they are labels, pass {attach}."
            )
        if spelling(column) or not evidence.has_values or _NVIDIA_ONLY.fullmatch(column):
            return None
        names = FIELDS | FOR_ACTIONS if has_actions else FIELDS
        field_name = nearest_field(column, names)
        # A field's name with a further word, such as `prompt_id`, is no misspelling.
        is_compound = re.split(r"[\s_-]", column.lower())[0] in ("prompt", "input", "model", "seed")
        if field_name not in names or field_name in ("id", "name", "input") or is_compound:
            return None
        return f"Column {brief(column)} is no field; did you mean {names[field_name]}?"


def with_structured_prompt(record: Record, reading: Reading) -> Record:
    """Move all but a record's fields under `prompt`, if it is itself a structured prompt."""
    cells = record.cells
    if record.untyped or reading.prompt_column or _STRUCTURED_PROMPT_KEYS.isdisjoint(cells):
        return record
    if any(spelling(column) in _PROMPTS for column in cells):
        return record
    forced_metadata = {letters(column) for column in reading.metadata_columns}
    prompt, others = {}, {}
    for column, value in cells.items():
        name = spelling(column)
        is_control = name in CONTROLS or (name in KINDS and isinstance(value, dict))
        is_field = (name in FIELDS and column not in _ALSO_IN_STRUCTURED_PROMPTS) or is_control
        if is_field or letters(column) in forced_metadata:
            others[column] = value
        else:
            prompt[column] = value
    return replace(record, cells=others | {"prompt": prompt})


def metadata_flags(columns: Collection[str]) -> str:
    """Return the flags that keep these columns as metadata."""
    return shlex.join(word for column in columns for word in ("--metadata-column", column))


def _may_be_a_control(column: str) -> bool:
    return bool(re.search("cont|depth|seg|edge|blur|wsm|^vis$", letters(column)))


def _nearest_control(column: str) -> str:
    return difflib.get_close_matches(column.lower(), CONTROLS, n=1, cutoff=0)[0]


def _listed(names: Collection[str]) -> str:
    shown = ", ".join(list(names)[:_NAMES_SHOWN])
    return shown if len(names) <= _NAMES_SHOWN else f"{shown} and {len(names) - _NAMES_SHOWN} more"
