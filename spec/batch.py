"""The bodies and answers of the batch routes, and the rules that client and server share."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import Field, computed_field

from .base import Body, View
from .errors import InvalidRequest
from .fidelity import FIDELITY
from .job import Failure, Job
from .jsontext import brief, check_json
from .request import RELEASE, JobRequest, ModelName, PoolName, WebhookUrl, fields_with
from .traits import Trait
from .upload import ATTACHMENT_PATTERN, UploadedFile
from .views import views_in

NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,99}$"
NAME_RULE = "up to 100 letters, digits, dots, dashes and underscores, a letter or digit first"
MAX_ID_CHARACTERS = 256
MAX_OUTPUTS = 10_000
MAX_SOURCE_CHARACTERS = 16_384
MAX_ATTACHMENTS = 64
MAX_ROWS_A_CALL = 1000
MAX_BYTES_A_CALL = 4 << 20
DEFAULT_SCORE = "default"
"""The score that is meant where no name is given."""

ScoreName = Annotated[str, Field(pattern=NAME_PATTERN)]

BatchStatus = Literal["running", "paused", "completed", "cancelled"]
Outcome = Literal["succeeded", "flagged", "failed", "cancelled", "deleted"]
RowEnd = Literal[Outcome, "pruned"]
RowStatus = Literal["queued", "running", RowEnd]
RowKind = Literal[RowEnd, "rejected"]

BATCH_WIDE = set(fields_with(Trait.BATCH_WIDE))
_CONTENT_FIELDS = set(fields_with(Trait.CONTENT))
# Prompts that differ in length by less than this cost about the same.
_CHARACTERS_OF_A_CLASS = 512


def row_id(value: object, field: str = "id") -> str:
    """Convert a user's id to text, so that 7, 7.0 and "7" name the same row."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, str | int | float) or value == "":
        raise InvalidRequest(f"{field}: {brief(value)} cannot name a row; use text or a number")
    check_json(value, (field,))
    text = str(value)
    if len(text) > MAX_ID_CHARACTERS:
        raise InvalidRequest(
            f"{field}: has {len(text):,} characters; the limit is {MAX_ID_CHARACTERS}"
        )
    return text


def seed_from(name: str) -> int:
    """Derive the seed of a row that gives none, from its group or else its id.

    Stored batches depend on this never changing.
    """
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:4]) >> 1


def next_seed(seed: int, name: str) -> int:
    """Return the seed that reseeding gives to the row or group `name` after `seed`."""
    return seed_from(f"{seed} {name}")


def with_labels_kept(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return the request of a row that has attachments, for which `match_input` is the default."""
    has_source = fields.get("input") or fields.get("controls") or fields.get("views")
    if has_source and not fields.get("action_mode") and fields.get("match_input") is None:
        return {**fields, "match_input": True}
    return dict(fields)


def shape_of(fields: Mapping[str, Any]) -> str:
    """Return a key that requests share if their differences hardly change their cost."""
    length = len(str(fields.get("prompt"))) + len(str(fields.get("negative_prompt")))
    if views := views_in(fields).values():
        length += sum(len(str(view.get("prompt") or fields.get("prompt"))) for view in views)
        fields = {**fields, "views": [view | {"prompt": None} for view in views]}
    settings = [(name, value) for name, value in fields.items() if name not in _CONTENT_FIELDS]
    return repr((settings, length // _CHARACTERS_OF_A_CLASS))


def check_score_name(name: str) -> None:
    """Refuse a name under which a caller cannot store scores."""
    if not re.fullmatch(NAME_PATTERN, name):
        raise InvalidRequest(f"score: {brief(name)} cannot name a score; use {NAME_RULE}")
    if name == FIDELITY:
        raise InvalidRequest(f"score: each transfer measures its own {FIDELITY}; use another name")


def require_score(batch: str, name: str, names: Sequence[str]) -> None:
    """Refuse the name of a score that is not among the batch's `names`."""
    if name not in names:
        known = f"its scores are {brief(list(names), 400)}" if names else "it has no scores yet"
        raise InvalidRequest(f"score: no clip of batch {batch} has a score {brief(name)}; {known}")


def check_fits_batch(request: JobRequest) -> None:
    """Refuse the fields that a batch decides for all of its rows."""
    if "priority" in request.model_fields_set and request.priority != "bulk":
        raise InvalidRequest(
            f'priority: {brief(request.priority)} is not possible, a batch runs at "bulk"; '
            "leave it out"
        )
    if request.webhook_url:
        raise InvalidRequest(
            "webhook_url: a batch has one webhook, not one a row; give it for the whole batch"
        )
    if request.expires_after is not None:
        raise InvalidRequest("expires_after: a batch's rows wait for their turn; leave it out")


class _Destination(Body):
    model: ModelName | None = None
    """Picks a pool that serves this model."""
    pool: PoolName | None = None
    """The pool to run in; `default` unless `model` picks another."""


class Reading(Body):
    """How a batch's file is read."""

    encoding: str | None = None
    sheet: str | None = None
    camera: str | None = None
    cameras: list[str] = []
    """The cameras of a LeRobot dataset that each become a row."""
    attach: list[str] = []
    """Columns whose files travel with the row into every export."""
    prompt_column: str | None = None
    metadata_columns: list[str] = []
    """Columns that are metadata, whatever their names or values suggest."""
    verbatim: bool = False
    """Accept prompts that look like spreadsheet errors, such as "1969" or "None"."""
    dataset_stats: bool = False
    """Give each episode of a LeRobot dataset that dataset's own `action_stats`."""


class Flags(Body):
    """What `reelq submit` applied to a batch's rows, and applies again if it is left out."""

    defaults: dict[str, Any] = {}
    """Request fields for the rows that leave them out."""
    num_outputs: Annotated[int, Field(ge=1, le=MAX_OUTPUTS)] = 1
    """How many clips each row gets."""
    vary: dict[str, list[str]] = {}
    """The values of each `{NAME}` in the prompts."""
    input_source: str | None = None
    """Where the `input` among the defaults came from."""
    untyped_columns: list[str] = []
    """Columns that came from a table, where even numbers are text. Exports infer their types."""
    reading: Annotated[Reading | None, Field(exclude_if=lambda reading: reading is None)] = None
    """How the file is read. It is absent from flags that release 2 stored."""


class NewBatch(_Destination):
    name: Annotated[str, Field(pattern=NAME_PATTERN)]
    """The batch's name, which is unique within its tenant."""
    webhook_url: WebhookUrl | None = None
    """Receives one signed `batch.completed` webhook."""
    flags: Flags | None = None
    """Replaces the flags that the batch remembers. The server only stores them for clients."""


class NewAttachment(Body):
    id: Annotated[str, Field(pattern=f"^{ATTACHMENT_PATTERN}$")]
    """What `POST /attachments` answered."""
    name: Annotated[str, Field(max_length=255, pattern=r"^[^/\x00]+$")]
    """The file's name, without a folder."""


class NewRows(Body):
    rows: Annotated[list[dict[str, Any]], Field(max_length=MAX_ROWS_A_CALL)]
    """Each is a request with an `id`, and with an `output_index` if that id has several clips.

    Its `sources` may say where each input came from, as in `{"input": "frames/a.png"}`. Its
    `attachments` are its files, as in `{"boxes": {"id": "file_…", "name": "a.json"}}`.
    Rows with the same `group` and `output_index` share a seed, and are reviewed together.
    """
    defaults: dict[str, Any] = {}
    """Request fields for the rows that leave them out."""
    dry_run: bool = False
    """Answer what the call would do, and change nothing."""
    itemize: bool = False
    """In a dry run, also answer with `to_send` and `to_render`."""


class InputShape(Body):
    width: Annotated[int, Field(ge=1, le=65536)]
    height: Annotated[int, Field(ge=1, le=65536)]
    num_frames: Annotated[int, Field(ge=1, lt=2**31)]
    fps: Annotated[float, Field(ge=0.001, le=1e6)] | None = None


class EstimateRequest(_Destination):
    requests: Annotated[list[dict[str, Any]], Field(max_length=MAX_ROWS_A_CALL)]
    defaults: dict[str, Any] = {}
    """Request fields for the requests that leave them out."""
    inputs: dict[str, InputShape] = {}
    """Describes files that have yet to be uploaded, under the made-up ids that requests give."""


_Text = Annotated[str, Field(max_length=1024, pattern=r"^[^\x00]*$")]


class RowFilter(Body):
    """Which of a batch's rows to list. A row must match all that is given."""

    status: list[RowKind] = []
    """Rows that ended in one of these ways. A rejected row counts only as `rejected`."""
    id: _Text | None = None
    where: Annotated[
        list[Annotated[_Text, Field(pattern=r"^[^=\x00]+=[^\x00]*$")]], Field(max_length=16)
    ] = []
    """`NAME=VALUE`, for a key of the row's metadata or a field of its request."""
    score: ScoreName | None = None
    """The score that the thresholds and `sort` go by, if not `default`. Some clip must have it."""
    score_at_least: Annotated[float, Field(allow_inf_nan=False)] | None = None
    score_below: Annotated[float, Field(allow_inf_nan=False)] | None = None
    grouped: bool = False
    """List all rows of a group, or else all outputs of an id, together."""
    sort: Literal["score", "-score"] | None = None
    """List the lowest or the highest score first, and unscored rows last."""
    count: bool = False
    """Also count the rows that match."""


class Counts(View):
    """Each row is counted once, so these add up to the batch's `rows`."""

    queued: int
    running: int
    succeeded: int
    flagged: int
    """The job succeeded, but its clip is blank or frozen."""
    failed: int
    cancelled: int
    deleted: int
    """The job was deleted, by its owner or by retention."""


class Cause(View):
    """Why some rows failed or were flagged."""

    code: str
    rows: int
    example_id: str
    message: str
    """The message of the example row."""


class JobWarning(View):
    """A warning that some jobs have. Those that differ only in their numbers count as one."""

    message: str
    """The warning of the example row."""
    rows: int
    example_id: str


class JobWarnings(View):
    data: list[JobWarning]
    """The most common first."""


class WarningCounter:
    """Counts warnings by kind. Those that differ only in their numbers are of one kind."""

    def __init__(self) -> None:
        self._rows = Counter[str]()
        self._examples: dict[str, tuple[str, str]] = {}
        """The message and the row's id of the first warning of each kind."""

    def add(self, warnings: Iterable[str], example_id: str, rows: int = 1) -> None:
        kinds = {re.sub(r"\d+", "0", warning): warning for warning in warnings}
        for kind, message in kinds.items():
            self._rows[kind] += rows
            self._examples.setdefault(kind, (message, example_id))

    def counts(self) -> list[JobWarning]:
        """Return one warning of each kind, the most common first."""
        warnings = []
        for kind, rows in self._rows.most_common():
            message, example_id = self._examples[kind]
            warnings.append(JobWarning(message=message, rows=rows, example_id=example_id))
        return warnings


class Batch(View):
    name: str
    tenant: str
    status: BatchStatus
    closed: bool
    """Whether submission is over. Only a closed batch completes; a new row reopens it."""
    incomplete: bool = False
    """Whether a submission has begun and not been finished."""
    pool: str
    model: str | None
    """Null until the pool's first worker has started."""
    revision: str | None
    release: int = RELEASE
    """The release of reelq whose defaults its rows keep."""
    rows: int
    counts: Counts
    superseded: int
    """How many times a row was submitted again with a request for another clip."""
    rejected: int = 0
    """How many rows have a rejected clip. `counts` has them under the outcome of their jobs."""
    pruned: int = 0
    """How many rows were pruned. They are not among `rows` or `counts`."""
    scores: list[str] = []
    """The names of the scores that its clips have."""
    failures: list[Cause]
    """Why rows failed or were flagged, the most common cause first."""
    rows_per_hour: float | None
    """Measured over the latest 100 clips. Null unless the batch is running and has made one."""
    eta_seconds: float | None
    gpu_seconds: float
    """The GPU time of the jobs that have ended, superseded ones included."""
    warnings: list[str]
    """What keeps the batch from completing."""
    created_at: datetime
    completed_at: datetime | None

    @property
    def unfinished(self) -> int:
        return self.counts.queued + self.counts.running


class BatchCost(View):
    gpu_seconds: float
    """The GPU time of the jobs that have ended."""
    gpu_seconds_left: float | None
    """An estimate for the others. Null until the batch or its pool has finished a job."""


class BatchPage(View):
    data: list[Batch]
    """The batches, newest first."""
    next_cursor: str | None


class Verdict(View):
    """A clip's score, and who gave it."""

    score: float
    answer: str | None
    model: str | None
    question: str | None
    measured: Annotated[bool, Field(exclude_if=lambda measured: not measured)] = False
    """Whether the clip's own job measured it."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def label(self) -> Literal["model-labelled", "imported", "measured"]:
        if self.measured:
            return "measured"
        return "model-labelled" if self.model else "imported"


class Attachment(UploadedFile):
    """A file that stays with a row."""

    name: str
    url: str
    """A link that works without a key for as long as `output.url` does."""


class BatchRow(View):
    id: str
    output_index: int
    group: str | None = None
    """The rows of a group that have the same `output_index` are the cameras of one variant."""
    number: int
    """Counts from 0 in the order of submission. A changed row keeps its number."""
    status: RowStatus
    reason: Failure | None
    """Why the row has no usable clip: its job's error, `blank`, `frozen`, `cancelled`,
    `deleted`, `rejected` or `pruned`."""
    job: Job | None
    """The row's current job, or null if that was deleted."""
    job_id: str | None = None
    """That job's id, even after it was deleted. Null for a pruned row."""
    first_job_id: str | None = None
    """The job that first made the row's clip. It stays if another renders that clip again."""
    decision: Literal["accepted", "rejected"] | None = None
    """What a review made of the row's clip. It does not change `status`."""
    verdict: Verdict | None = None
    """The score named `default`."""
    scores: dict[str, Verdict] = {}
    """All of the clip's scores by name. A transfer has `fidelity`."""
    attachments: dict[str, Attachment] = {}
    """The row's files, by the name of their column."""
    sources: dict[str, str] = {}
    """The path or URL that each input came from."""
    input_urls: dict[str, str] = {}
    """A link to each input, which works without a key for as long as `output.url` does."""


class RowPage(View):
    data: list[BatchRow]
    next_cursor: str | None
    count: int | None = None
    """With `count`, how many rows match on all pages together."""


class RowsTaken(View):
    """What a submission does. The first three add up to its rows; the rest appear unless 0."""

    added: int
    """Rows that are new, or had been pruned, or whose job had been deleted."""
    changed: int
    """Rows that now ask for another clip."""
    unchanged: int
    """Rows that keep their job."""
    updated: int = 0
    """Unchanged rows that were updated in place, for example with new metadata or attachments."""
    restored: int = 0
    """Changed or pruned rows that get back a clip that they had, and so need no new job."""
    redone: int = 0
    """Added rows that are rendered again because their job had been deleted."""
    superseded_clips: int = 0
    """Finished clips that changed rows give up. They stay on the server, and can be restored."""
    superseded_gpu_seconds: float = 0
    """The GPU time that those clips took."""
    to_send: list[int] = []
    """With `itemize`, the positions in `rows` of those that would change the batch."""
    to_render: list[int] = []
    """With `itemize`, the positions of those whose clip has yet to be rendered."""


class Retried(View):
    retried: int
    left: int
    """How many rows did not fit under the tenant's limit on queued jobs."""


class Cost(View):
    """The estimate for one request."""

    gpu_seconds: float = 0
    bytes: int = 0
    error: Failure | None = None
    """Why the pool cannot run it."""
    warnings: list[str] = []
    """Those of its job's warnings that do not depend on the prompt."""


class Estimate(View):
    model: str
    measured: bool
    """True if the estimate rests on the pool's recent jobs, false if on figures for an H100."""
    data: list[Cost]
    vocabulary: list[str] = []
    """The words that the model knows, if it is a miniature."""
