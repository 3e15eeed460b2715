"""Works through the jobs that wait for a prompt, a few at a time, with the tenants taking turns."""

import io
import itertools
import json
import logging
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress

from PIL import Image

from ...jobs.db.database import Row
from ...jobs.db.tables import JobRecord
from ...jobs.db.texts import to_json
from ...jobs.errors import Broken, Unavailable
from ...jobs.outages import every, retrying
from ...jobs.queue import upsampling
from ...jobs.queue.upsampling import Upsampled
from ...jobs.service import JobService
from ...jobs.storage import uploads
from ...llm import EndpointAway, MalformedAnswer, QuestionRefused
from ...media.inputs import probe, read_frames
from ...spec.errors import InvalidRequest, ReelqError
from ...spec.job import PRIORITIES, Failure
from ...spec.prompts import plain_text
from ...spec.request import JobRequest
from ...spec.resolve import card_to_guess_with, resolve
from .writer import PromptWriter

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 300
_LONGEST_SIDE = 768
_WAKE = 1024


class Upsampler:
    """Any number of API processes may run one. Each keeps its own count of the tenants' turns."""

    def __init__(self, service: JobService) -> None:
        self._service, self._db, self._settings = service, service.db, service.settings
        self._writer = PromptWriter(service.settings)
        self._asking: dict[str, JobRecord] = {}
        self._turns: dict[str | int, int] = {}
        """When each tenant and each lane was last served."""
        self._clock = itertools.count(1)
        self._paused_until = 0.0
        self._lock = threading.Lock()

    def start(self, stop: threading.Event) -> None:
        every(_POLL_SECONDS, self.dispatch, stop)
        every(self._settings.lease_seconds / 4, self._renew, stop)

    def close(self) -> None:
        self._paused_until = float("inf")
        self._writer.close()

    def dispatch(self) -> None:
        """Start on as many prompts as there is room for."""
        while time.monotonic() >= self._paused_until and (job := self.take()):
            if job.upsampled_prompt:
                self.upsample(job)
            else:
                threading.Thread(target=self.upsample, args=(job,), daemon=True).start()

    def take(self) -> JobRecord | None:
        """The next job of the tenant that has the fewest questions open, or has waited longest."""
        with self._lock:
            busy = Counter(job.tenant for job in self._asking.values())
        if busy.total() >= self._settings.llm_concurrency:
            return None

        def order(lane: Row) -> tuple[int, ...]:
            tenant = busy[lane.tenant], self._turns.get(lane.tenant, 0)
            return *tenant, PRIORITIES.index(lane.priority), self._turns.get(lane.id, 0)

        for lane in sorted(upsampling.waiting_lanes(self._db), key=order):
            if job := upsampling.take(self._db, lane.id, self._settings.lease_seconds):
                if not job.upsampled_prompt:
                    self._turns[lane.tenant] = self._turns[lane.id] = next(self._clock)
                    with self._lock:
                        self._asking[job.id] = job
                return job
        return None

    def _renew(self) -> None:
        with self._lock:
            keys = [job.upsampling_key for job in self._asking.values()]
        if keys:
            upsampling.renew(self._db, keys, self._settings.lease_seconds)

    def upsample(self, job: JobRecord) -> None:
        """If the outcome cannot be recorded, the lease runs out and the job is taken again."""
        try:
            if job.upsampled_prompt:
                self._complete(job, Upsampled(job.upsampled_prompt, job.upsampled_by))
            else:
                self._ask(job)
        except (Unavailable, Broken) as error:
            log.warning("%s: its prompt will be upsampled again. %s", job.id, error.message)
        finally:
            with self._lock:
                self._asking.pop(job.id, None)

    def _ask(self, job: JobRecord) -> None:
        settings = self._settings
        try:
            request = JobRequest.model_validate(json.loads(job.request) | {"negative_prompt": ""})
            request = request.stored_by(job.release)
            question = plain_text(request.prompt), self._seconds(job, request), self._jpegs(request)
            prompt, model = self._writer.write(*question)
        except (EndpointAway, Unavailable, Broken) as error:
            asked = error.retry_after if isinstance(error, EndpointAway) else 0
            pause = min(max(asked, settings.retry_seconds / 2), _LONGEST_PAUSE_SECONDS)
            self._paused_until = max(self._paused_until, time.monotonic() + pause)
            cause = f"Waiting to upsample the prompt. {error.message}"
            if cause != job.upsampling_warning:
                log.warning("%s: %s", job.id, cause)
            upsampling.postpone(self._db, job, cause, settings.retry_seconds)
        except Exception as error:
            upsampling.fail(self._db, job, _failure(job, error))
        else:
            # An answer has been paid for, so it is worth keeping through an outage of the database.
            retrying(job.id, lambda: self._complete(job, Upsampled(to_json(prompt), model)))

    def _complete(self, job: JobRecord, answer: Upsampled) -> None:
        upsampling.complete(self._db, job, answer)
        self._service.etas.forget(job.pool)
        self._service.announcer.announce(job.pool, _WAKE)

    def _seconds(self, job: JobRecord, request: JobRequest) -> float | None:
        """The clip's length, or None for an image. It is a guess if the pool has no model yet."""
        card = self._service.router.route(None, job.pool)[1] or card_to_guess_with(request)
        frames, fps = (
            request.num_frames or card.defaults.num_frames,
            request.fps or card.defaults.fps,
        )
        with suppress(InvalidRequest):  # Only a worker knows for sure whether the job can run.
            recipe = resolve(request, card, uploads.sources_for(self._db, job.tenant, request))
            frames, fps = recipe.num_frames, recipe.fps
        return None if frames == 1 else frames / fps

    def _jpegs(self, request: JobRequest) -> list[bytes]:
        """The frame from which the clip starts, if it has an input."""
        if request.input is None:
            return []
        with tempfile.TemporaryFile() as file:
            key, _ = uploads.locate(self._db, request.input)
            uploads.fetch(self._service.store, request.input, key, file)
            file.flush()
            source = probe(file)
            shrink = min(_LONGEST_SIDE / max(source.width, source.height), 1)
            width, height = (max(round(side * shrink), 1) for side in (source.width, source.height))
            (frame,) = read_frames(file, width, height, 1, request.condition_video_keep)
        Image.fromarray(frame).save(jpeg := io.BytesIO(), "JPEG", quality=90)
        return [jpeg.getvalue()]


def _failure(job: JobRecord, error: Exception) -> Failure:
    if isinstance(error, MalformedAnswer | QuestionRefused):
        needs_vision = isinstance(error, QuestionRefused) and job.input
        hint = " A job with an input needs a model that can see pictures" if needs_vision else ""
        message = f"The prompt could not be upsampled. {error.message}.{hint}"
        return Failure(code="upsampling_failed", message=message)
    if isinstance(error, ReelqError):
        return Failure(code=error.code, message=error.message)
    log.error("%s: unexpected error while upsampling", job.id, exc_info=error)
    return Failure(code="internal_error", message="Upsampling failed; the API's log has the cause")
