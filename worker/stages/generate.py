"""The middle stage: a job's time on the ranks. The replica's loop advances it step by step."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from time import monotonic

from ...jobs.queue import transitions
from ...spec.cost import step_flops
from ...spec.errors import GuardrailBlocked
from ..ranks.group import RankGroup
from ..ranks.messages import Stepped
from ..running_job import Attempt
from .finish import Finisher
from .pipe import Pipe
from .reader import Reader
from .saves import Saves


class OpenJob:
    """A job whose chain of chunks is open on the ranks. It waits there while others are stepped."""

    def __init__(self, attempt: Attempt, reader: Reader, group: RankGroup, saves: Saves) -> None:
        self.attempt, self.lease, self.recipe = attempt, attempt.lease, reader.recipe
        self.priority = self.lease.job.priority
        self.owed_seconds = 0.0
        """Time that it has earned by being paused, so that interactive jobs cannot starve it."""
        self.end_is_expected = False
        self.step_work = step_flops(group.plan.card.architecture, self.recipe)
        self._group, self._reader = group, reader
        self._saves = saves
        self._chunks_begun = self._step = 0
        self._pipe: Pipe | None = None

    @property
    def steps_left(self) -> int:
        return self.recipe.steps - self._step

    @property
    def seconds_left(self) -> float:
        """An estimate for the remaining steps, without decoding."""
        return self.steps_left * self.lease.step_seconds

    @property
    def chunk_is_denoised(self) -> bool:
        return self._step == self._chunks_begun * self.recipe.num_inference_steps

    @property
    def may_be_paused(self) -> bool:
        if not transitions.may_be_paused(self.lease.job):
            return False
        return self.steps_left > 0 and self.owed_seconds <= self.lease.step_seconds

    def begin_chunk(self) -> None:
        attempt, inputs = self.attempt, self._reader.next_chunk(self.attempt)
        with attempt.timing("text"), self._screening("prompt_guardrail"):
            if self._chunks_begun:
                begun = self._group.next_chunk(attempt.key, inputs)
            else:
                begun = self._group.begin(attempt.key, self.recipe, inputs)
        attempt.warn(*begun.warnings)
        if restored := self._saves.restore(self._chunks_begun):
            self._moved_to(restored)
        else:
            self.lease.step = self._step
        self._chunks_begun += 1

    def record_step(self, stepped: Stepped) -> None:
        self._moved_to(stepped)
        self.lease.step, self.lease.step_seconds = stepped.step, stepped.seconds
        self.owed_seconds = max(self.owed_seconds - stepped.seconds, 0)
        if self.chunk_is_denoised and self.steps_left:
            self._saves.write(self._step)  # The ranks forget a chunk when they decode it.
        self._saves.save_if_due(self._step)

    def save_soon(self) -> None:
        """For a worker that may stop at any moment. The last step need not wait for its turn."""
        if self.steps_left:
            self._saves.save_if_due(self._step, hurry=True)
        else:
            self._saves.save(self._step)

    def save_now(self) -> None:
        self._saves.save(self._step)
        self._saves.wait()

    def finish_chunk(self, finisher: Finisher) -> bool:
        """Decode the chunk for the finishing stage, and begin the next one if there is one.

        Returns True after the last chunk, from when on the finishing stage owns the attempt.
        """
        attempt, last = self.attempt, not self.steps_left
        self.lease.require_held()
        pipe = self._pipe = self._pipe or finisher.start(attempt, self.recipe)
        pipe.wait_for_room()
        for stream in self.recipe.decoded_streams:
            screening = self._screening("frames_guardrail") if stream == "video" else nullcontext()
            with attempt.timing("decode"), screening:
                pipe.send(stream, self._group.decode(attempt.key, stream), last)
        attempt.provenance["peak_memory_mb"] = round(self._group.peak_memory_bytes / 2**20, 3)
        if last:
            pipe.close(complete=True)
        else:
            self.begin_chunk()
        return last

    def close(self) -> None:
        """Release the inputs, and tell the finishing stage if no more will come."""
        self._reader.close()
        self._saves.close()
        if self._pipe:
            self._pipe.close(complete=False)

    def _moved_to(self, stepped: Stepped) -> None:
        self._step, self.lease.stepped_at = stepped.step, monotonic()
        self.attempt.provenance["computed_steps"] = stepped.computed
        self.attempt.provenance["shared_steps"] = stepped.shared
        self.attempt.provenance.update(stepped.reports)

    @contextmanager
    def _screening(self, check: str) -> Iterator[None]:
        """Record a guardrail that runs inside the block, once it has given its verdict."""
        try:
            yield
        except GuardrailBlocked:
            self.attempt.checked(check)
            raise
        if self.recipe.guardrails:
            self.attempt.checked(check)


def step_together(group: RankGroup, jobs: Sequence[OpenJob]) -> None:
    """Take one step of each job, and split its time between them by their arithmetic."""
    work = sum(job.step_work for job in jobs)
    with ExitStack() as clocks:
        for job in jobs:
            clocks.enter_context(job.lease.holding_replica(job.step_work / work))
            clocks.enter_context(job.attempt.timing("denoise"))
        answers = group.step(*(job.attempt.key for job in jobs))
    for job, stepped in zip(jobs, answers, strict=True):
        job.record_step(stepped)
