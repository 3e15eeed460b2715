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
from ...jobs.fleet.wakeups import ALL_REPLICAS
from ...jobs.outages import every, retrying
from ...jobs.queue import upsampling
from ...jobs.queue.upsampling import Upsampled
from ...jobs.service import JobService
from ...jobs.storage import uploads
from ...llm import EndpointUnavailable, MalformedAnswer, QuestionRefused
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


class PromptUpsampler:
    """Upsamples the prompts of waiting jobs in the background.

    Any number of API processes may run one. Each keeps its own count of the tenants' turns.
    """

    def __init__(self, service: JobService) -> None:
        self._service, self._db, self._settings = service, service.db, service.settings
        self._writer = PromptWriter(service.settings)
        self._asking: dict[str, JobRecord] = {}
        # These hold the number of the turn in which each tenant and each lane was last served.
        self._tenant_turns: dict[str, int] = {}
        self._lane_turns: dict[int, int] = {}
        self._turn_numbers = itertools.count(1)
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
        while time.monotonic() >= self._paused_until:
            job = self.take()
            if job is None:
                return
            if job.upsampled_prompt:
                self.upsample(job)
            else:
                threading.Thread(target=self.upsample, args=(job,), daemon=True).start()

    def take(self) -> JobRecord | None:
        """Lease the next job, or return None if there is none or no room for another call.

        The tenant with the fewest open calls goes first, and then the one that has waited longest.
        """
        with self._lock:
            open_calls = Counter(job.tenant for job in self._asking.values())
        if open_calls.total() >= self._settings.llm_concurrency:
            return None

        def order(lane: Row) -> tuple[int, ...]:
            return (
                open_calls[lane.tenant],
                self._tenant_turns.get(lane.tenant, 0),
                PRIORITIES.index(lane.priority),
                self._lane_turns.get(lane.id, 0),
            )

        for lane in sorted(upsampling.waiting_lanes(self._db), key=order):
            if job := upsampling.take(self._db, lane.id, self._settings.lease_seconds):
                if not job.upsampled_prompt:
                    turn = next(self._turn_numbers)
                    self._tenant_turns[lane.tenant] = turn
                    self._lane_turns[lane.id] = turn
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
        """Get the prompt of a job from `take`, and record the outcome.

        If the outcome cannot be recorded, the lease runs out and the job is taken again.
        """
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
        """Call the language model, and then complete, postpone or fail the job."""
        settings = self._settings
        try:
            request = JobRequest.model_validate(json.loads(job.request) | {"negative_prompt": ""})
            request = request.stored_by(job.release)
            prompt, model = self._writer.write(
                plain_text(request.prompt), self._seconds(job, request), self._jpegs(request)
            )
        except (EndpointUnavailable, Unavailable, Broken) as error:
            retry_after = error.retry_after if isinstance(error, EndpointUnavailable) else 0
            pause = min(max(retry_after, settings.retry_seconds / 2), _LONGEST_PAUSE_SECONDS)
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
        self._service.announcer.announce(job.pool, ALL_REPLICAS)

    def _seconds(self, job: JobRecord, request: JobRequest) -> float | None:
        """Return the clip's length, or None for an image. It is a guess if the pool has no
        model."""
        _, pool_card = self._service.router.route(None, job.pool)
        card = pool_card or card_to_guess_with(request)
        frames = request.num_frames or card.defaults.num_frames
        fps = request.fps or card.defaults.fps
        with suppress(InvalidRequest):  # Only a worker knows for sure whether the job can run.
            recipe = resolve(request, card, uploads.sources_for(self._db, job.tenant, request))
            frames, fps = recipe.num_frames, recipe.fps
        return None if frames == 1 else frames / fps

    def _jpegs(self, request: JobRequest) -> list[bytes]:
        """Return the frame from which the clip starts, or nothing if it has no input."""
        if request.input is None:
            return []
        with tempfile.TemporaryFile() as file:
            key, _ = uploads.locate(self._db, request.input)
            uploads.fetch(self._service.store, request.input, key, file)
            file.flush()
            source = probe(file)
            shrink = min(_LONGEST_SIDE / max(source.width, source.height), 1)
            width = max(round(source.width * shrink), 1)
            height = max(round(source.height * shrink), 1)
            (frame,) = read_frames(file, width, height, 1, request.condition_video_keep)
        jpeg = io.BytesIO()
        Image.fromarray(frame).save(jpeg, "JPEG", quality=90)
        return [jpeg.getvalue()]


def _failure(job: JobRecord, error: Exception) -> Failure:
    """Return what a job shows for an error that asking again would not cure."""
    if isinstance(error, MalformedAnswer | QuestionRefused):
        needs_vision = isinstance(error, QuestionRefused) and job.input
        hint = " A job with an input needs a model that can see pictures" if needs_vision else ""
        message = f"The prompt could not be upsampled. {error.message}.{hint}"
        return Failure(code="upsampling_failed", message=message)
    if isinstance(error, ReelqError):
        return Failure(code=error.code, message=error.message)
    log.error("%s: unexpected error while upsampling", job.id, exc_info=error)
    return Failure(code="internal_error", message="Upsampling failed; the API's log has the cause")
