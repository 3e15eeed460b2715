"""The bodies and answers of the routes that reject, accept, reseed, score and prune clips."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from .base import Body, View
from .batch import DEFAULT_SCORE, MAX_OUTPUTS, MAX_ROWS_A_CALL, ScoreName, row_id
from .errors import InvalidRequest

MAX_NOTE_CHARACTERS = 4000

Note = Annotated[str, Field(max_length=MAX_NOTE_CHARACTERS, pattern=r"^[^\x00]*$")]


def _as_id(value: object) -> str:
    try:
        return row_id(value)
    except InvalidRequest as error:
        raise ValueError(error.message.removeprefix("id: ")) from None


_Id = Annotated[str, BeforeValidator(_as_id)]


class Clip(Body):
    """Names one clip, or all outputs of a row."""

    id: _Id | None = None
    """A row's id, or that of a row which was swept. If none has it, it is taken for a job's."""
    output_index: Annotated[int, Field(ge=0, lt=MAX_OUTPUTS)] | None = None
    """One of the row's outputs. The default is all of them."""
    job_id: _Id | None = None
    """A job's id or a `first_job_id`. It names the very clip, and `id` is then ignored."""
    reason: Note | None = None
    """Why it is rejected. Exports list this."""

    @model_validator(mode="after")
    def _names_something(self) -> Self:
        if self.id is None and self.job_id is None:
            raise ValueError("needs an id or a job_id")
        return self


class ScoredClip(Clip):
    score: float
    """Higher is better."""
    answer: Note | None = None
    camera: Note | None = None
    """One of the clip's `views`, whose score is then stored as `NAME.CAMERA`. Once all have one,
    the lowest is the clip's. A clip without views ignores this."""


def camera_score(name: str, camera: str) -> str:
    """Return the name under which one camera of a clip has a score."""
    return f"{name}.{camera}"


class Clips(Body):
    clips: Annotated[list[Clip], Field(max_length=MAX_ROWS_A_CALL)]
    dry_run: bool = False
    """Only find the clips, and change nothing."""
    alone: bool = False
    """Leave the other rows of their groups as they are."""


class Scores(Body):
    clips: Annotated[list[ScoredClip], Field(max_length=MAX_ROWS_A_CALL)]
    name: ScoreName = DEFAULT_SCORE
    """A clip has one score of each name."""
    model: Note | None = None
    """The model that gave these scores, which marks them as model-labelled."""
    question: Note | None = None
    dry_run: bool = False


class Reviewed(View):
    changed: int = 0
    unchanged: int = 0
    """Clips that were in that state already."""
    skipped: int = 0
    """Rows that have no clip for the call to act on, such as those that are still queued."""
    job_ids: list[str] = []
    """Only from a dry run: the jobs of the clips that were named."""


class Rejection(View):
    first_job_id: str
    job_id: str
    id: str
    output_index: int
    sha256: str | None
    """Null if the job had been deleted before it was rejected."""
    reason: str


class RejectionPage(View):
    data: list[Rejection]
    next_cursor: str | None


Verb = Literal["reject", "accept", "reseed", "prune"]
