"""Has a vision model score a batch's clips, and stores each verdict as soon as it is given."""

import io
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ..llm import (
    Answer,
    ChatEndpoint,
    EndpointUnavailable,
    MalformedAnswer,
    QuestionRefused,
)
from ..spec.batch import BatchRow, RowFilter, check_score_name
from ..spec.errors import InvalidRequest, ReelqError
from ..spec.job import Job
from ..spec.jsontext import check_json
from ..spec.prompts import plain_text
from ..spec.review import MAX_NOTE_CHARACTERS, Clip, ScoredClip
from .errors import ApiError
from .frames import clip_of, pictures_at, source_of
from .manifest.sweep import fill, placeholders
from .review import Review
from .session import Session, checked_key, parse_http_url, stop_if_cancelled
from .verdicts import Rating, read_rating

if TYPE_CHECKING:
    from PIL.Image import Image

DEFAULT_FRAMES, MAX_FRAMES = 5, 64
DEFAULT_CONCURRENCY, MAX_CONCURRENCY = 4, 64

_LONGEST_SIDE = 768
_RETRY_SECONDS = 600
FIRST_PAUSE_SECONDS = 0.5
_MAX_PAUSE_SECONDS = 30
_MAX_FAILURES_AT_THE_START = 20
_BESIDE_SOURCE = (
    "In each picture, the source video is on the left, and the generated one on the right."
)


@dataclass
class Judged:
    """What a judging run did. All of its verdicts are model-labelled."""

    judged: int = 0
    already_judged: int = 0
    """Clips that had a verdict on this question, and were not shown again."""
    replaced: int = 0
    """Judged clips that had another score of that name before."""
    rejected: int = 0
    failed: dict[str, str] = field(default_factory=dict)
    """By job, why a clip got no verdict. The next run tries those again."""

    @property
    def has_any_verdict(self) -> bool:
        return self.judged > 0 or self.already_judged > 0


@dataclass(frozen=True)
class JudgeOptions:
    """What a judging run asks, and of which model."""

    question: str
    """`{prompt}` and `{COLUMN}` in it are filled from each row, and with views `{camera}`."""
    model: str | None
    frames: int
    concurrency: int
    reject_below: float | None
    again: bool
    score: str
    """The name under which the verdicts are stored."""
    source: bool
    """Whether each picture has the source beside the clip."""
    hide_prompt: bool
    """Whether to keep the clip's prompt from the model, which may believe it over the pictures."""

    def __post_init__(self) -> None:
        check_score_name(self.score)
        check_json(self.question, ("question",))
        if not self.question.strip() or len(self.question) > MAX_NOTE_CHARACTERS:
            raise InvalidRequest(f"question: needs 1 to {MAX_NOTE_CHARACTERS:,} characters")
        if not 1 <= self.frames <= MAX_FRAMES:
            raise InvalidRequest(f"frames: {self.frames} is not from 1 to {MAX_FRAMES}")
        if not 1 <= self.concurrency <= MAX_CONCURRENCY:
            raise InvalidRequest(
                f"concurrency: {self.concurrency} is not from 1 to {MAX_CONCURRENCY}"
            )
        if self.reject_below is not None and not 0 <= self.reject_below <= 1:
            raise InvalidRequest(f"reject_below: {self.reject_below:g} is not a score from 0 to 1")


def endpoint_for(url: str | None, model: str | None, key: str | None) -> ChatEndpoint:
    """Return the judge's endpoint. The URL and the key default to those of the environment."""
    url = url or os.environ.get("REELQ_LLM_URL", "")
    if key is None:
        key = os.environ.get("REELQ_LLM_KEY", "")
    key = checked_key(key, "REELQ_LLM_KEY")
    if parse_http_url(url) is None:
        raise InvalidRequest(
            "Name the judge's endpoint with --llm-url or REELQ_LLM_URL, as in http://gpu1:8000/v1"
        )
    return ChatEndpoint(url, model, key)


class Judge:
    """One judging run over a batch."""

    def __init__(
        self, session: Session, batch: str, endpoint: ChatEndpoint, options: JudgeOptions
    ) -> None:
        self._session, self._review = session, Review(session, batch)
        self._endpoint, self._options = endpoint, options
        self._stopping = threading.Event()
        self._has_answered = False
        self._paused_until = 0.0

    def run(self, on_progress: Callable[[int], None]) -> Judged:
        done = Judged()
        for row, error in self._judge_all(done):
            if error is None:
                done.judged += 1
                if self._options.score in row.scores:
                    done.replaced += 1
            else:
                done.failed[str(row.job_id)] = error.message
                if len(done.failed) == _MAX_FAILURES_AT_THE_START and not done.has_any_verdict:
                    raise ReelqError(f"The first {len(done.failed)} clips got no verdict. {error}")
            stop_if_cancelled()
            on_progress(done.judged + done.already_judged + len(done.failed))
        if self._options.reject_below is not None and done.has_any_verdict:
            done.rejected = self._reject_below(self._options.reject_below)
        return done

    def _judge_all(self, done: Judged) -> Iterator[tuple[BatchRow, ReelqError | None]]:
        """Judge the clips that need it, a few at a time, and yield each row with any error."""
        pending: dict[Future[ReelqError | None], BatchRow] = {}

        def collect(max_pending: int) -> Iterator[tuple[BatchRow, ReelqError | None]]:
            while len(pending) > max_pending:
                for future in wait(pending, return_when=FIRST_COMPLETED).done:
                    yield pending.pop(future), future.result()

        with ThreadPoolExecutor(self._options.concurrency) as threads:
            try:
                for row in self._review.rows(RowFilter(status=["succeeded", "flagged"])):
                    if self._is_judged(row) and not self._options.again:
                        done.already_judged += 1
                    elif row.job and row.job.output:
                        pending[threads.submit(self._judge, row.job)] = row
                        yield from collect(self._options.concurrency - 1)
                yield from collect(0)
            finally:  # The questions that are under way still get their verdicts stored.
                self._stopping.set()

    def _is_judged(self, row: BatchRow) -> bool:
        verdict = row.scores.get(self._options.score)
        if verdict is None or verdict.question != self._options.question:
            return False
        return self._options.model in (None, verdict.model)

    def _reject_below(self, threshold: float) -> int:
        """Reject the clips that this judge scored lower, unless a person has accepted them."""
        reason = f"Model-labelled: its score is below {threshold:g} for: {self._options.question}"
        clips = [
            Clip(job_id=row.job_id, reason=reason[:MAX_NOTE_CHARACTERS])
            for row in self._review.rows(
                RowFilter(score=self._options.score, score_below=threshold)
            )
            if self._is_judged(row) and row.decision is None
        ]
        return self._review.change("reject", clips).changed

    def _judge(self, job: Job) -> ReelqError | None:
        """Judge one clip, or each of its cameras.

        Returns why it got no verdict, and raises what would stop others too.
        """
        options, verdicts = self._options, []
        cameras: list[str | None] = [*job.views] or [None]
        try:
            for camera in cameras:
                text = _text_for(job, camera, options)
                (score, answer), model = self._ask_with_retries(text, self._jpegs(job, camera))
                verdicts.append(
                    ScoredClip(job_id=job.id, camera=camera, score=score, answer=answer)
                )
            self._review.score(verdicts, options.score, model or "unnamed model", options.question)
        except (InvalidRequest, MalformedAnswer, QuestionRefused) as error:
            return error
        except ApiError as error:
            if error.status not in (404, 422) and error.code != "checksum_mismatch":
                raise
            return error  # The job was deleted meanwhile, or its file is damaged.
        return None

    def _jpegs(self, job: Job, camera: str | None) -> list[bytes]:
        """Return pictures of evenly spaced frames, the first and the last among them."""
        assert job.output
        count, last = self._options.frames, job.output.num_frames - 1
        numbers = sorted({round(n * last / max(count - 1, 1)) for n in range(count)})
        with clip_of(self._session, job, camera) as clip:
            frames = pictures_at(clip, numbers, _LONGEST_SIDE)
        if self._options.source:
            with source_of(self._session, job, camera) as source:
                frames = list(
                    map(_side_by_side, pictures_at(source, numbers, _LONGEST_SIDE), frames)
                )
        return [_jpeg(frame) for frame in frames]

    def _ask_with_retries(self, text: str, frames: list[bytes]) -> Answer[Rating]:
        """Ask for a verdict. While the endpoint is busy or down, all threads pause."""
        deadline = time.monotonic() + _RETRY_SECONDS
        pause = FIRST_PAUSE_SECONDS
        while not self._stopping.wait(max(self._paused_until - time.monotonic(), 0)):
            try:
                answer = self._endpoint.ask_greedily(text, read_rating, frames)
            except EndpointUnavailable as outage:
                if outage.status is not None:
                    self._has_answered = True
                # An endpoint that has never answered is more likely a wrong URL than a restart.
                may_pass = self._has_answered and _is_temporary(outage.status)
                until = time.monotonic() + max(pause, outage.retry_after)
                if not may_pass or until > deadline:
                    message = f"{outage}. The verdicts so far are stored; run it again to go on"
                    raise EndpointUnavailable(message, outage.status) from None
                self._paused_until = max(self._paused_until, until)
                pause = min(2 * pause, _MAX_PAUSE_SECONDS)
            else:
                self._has_answered = True
                return answer
        raise EndpointUnavailable("The run has stopped")


def _is_temporary(status: int | None) -> bool:
    """Whether a call may work later. Without a status, the connection was lost."""
    return status is None or status in (408, 429) or 500 <= status < 600


def _text_for(job: Job, camera: str | None, options: JudgeOptions) -> str:
    prompt = plain_text(job.views[camera].prompt if camera else job.request["prompt"])
    values = (job.metadata or {}) | {"prompt": prompt} | ({"camera": camera} if camera else {})
    lines = ["The pictures are frames of one video, in order."]
    if not options.hide_prompt:
        lines.append(f"It was generated from this prompt: {prompt}")
    if options.source:
        lines.append(_BESIDE_SOURCE)
    lines += ["", f"Question: {_filled(options.question, values)}", "Answer yes or no."]
    return "\n".join(lines)


def _filled(question: str, values: Mapping[str, object]) -> str:
    if missing := placeholders(question) - values.keys():
        raise InvalidRequest(f"question: the row has no column to fill {{{min(missing)}}} with")
    return str(fill(question, {name: str(value) for name, value in values.items()}))


def _side_by_side(source: "Image", frame: "Image") -> "Image":
    both = frame.crop((-frame.width, 0, frame.width, frame.height))
    both.paste(source.resize(frame.size))
    return both


def _jpeg(picture: "Image") -> bytes:
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", quality=90)
    return buffer.getvalue()
