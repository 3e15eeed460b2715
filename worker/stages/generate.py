"""The middle stage: a job's time on the ranks. The replica's loop advances it step by step."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from time import monotonic

from ...spec.cost import step_flops
from ...spec.errors import GuardrailBlocked
from ..ranks.group import RankGroup
from ..ranks.messages import Stepped
from ..running_job import RunningJob
from ..schedule import JobSnapshot
from .finish import Finisher
from .pipe import Pipe
from .reader import Reader
from .saves import Saves


class Stepper:
    """Takes one job through its chunks on the ranks: it begins, steps, saves and decodes each."""

    def __init__(self, job: RunningJob, reader: Reader, group: RankGroup, saves: Saves) -> None:
        self.job, self.recipe, self.saves = job, reader.recipe, saves
        self.priority = job.record.priority
        self.step = 0
        """How many steps the ranks have taken or restored, over all chunks."""
        self.step_flops = step_flops(group.plan.card.architecture, self.recipe)
        self.has_asked_to_read_ahead = False
        self._group, self._reader = group, reader
        self._chunks_begun = 0
        self._pipe: Pipe | None = None

    @property
    def steps_left(self) -> int:
        return self.recipe.steps - self.step

    @property
    def seconds_left(self) -> float:
        """An estimate for the remaining steps, without decoding."""
        return self.steps_left * self.job.step_seconds

    @property
    def chunk_is_denoised(self) -> bool:
        return self.step == self._chunks_begun * self.recipe.num_inference_steps

    def snapshot(self) -> JobSnapshot:
        return JobSnapshot(
            key=self.job.key,
            record=self.job.record,
            steps_left=self.steps_left,
            step_seconds=self.job.step_seconds,
            owed_seconds=self.job.owed_seconds,
            chunk_is_denoised=self.chunk_is_denoised,
            is_revoked=self.job.revoked.is_set(),
        )

    def begin_chunk(self) -> None:
        """Begin the next chunk on the ranks, from an earlier attempt's state if there is one."""
        job, recipe = self.job, self.recipe
        opens_first = recipe.is_causal or recipe.input_parts > 1
        if opens_first and not self._chunks_begun:
            # A causal job's prompt is encoded and its graph recorded while its frames are read.
            with job.timing("text"), self._recording_guardrail("prompt_guardrail"):
                self._group.begin(job.key, recipe, None)
        for _ in range(recipe.input_parts):
            inputs = self._reader.next_chunk(job)
            with job.timing("text"), self._recording_guardrail("prompt_guardrail"):
                if self._chunks_begun or opens_first:
                    begun = self._group.next_chunk(job.key, inputs)
                else:
                    begun = self._group.begin(job.key, recipe, inputs)
        job.warn(*begun.warnings)
        if restored := self.saves.restore(self._chunks_begun):
            self._move_to(restored)
        else:
            job.step = self.step
        self._chunks_begun += 1

    def record_step(self, stepped: Stepped) -> None:
        """Record a step that the ranks have taken, and begin a save if one is due."""
        job = self.job
        self._move_to(stepped)
        job.step, job.step_seconds = stepped.step, stepped.seconds
        job.owed_seconds = max(job.owed_seconds - stepped.seconds, 0)
        ends_state = self._chunks_begun % self.recipe.chunks_per_state == 0
        if self.chunk_is_denoised and ends_state and self.steps_left:
            self.saves.write(self.step)  # The ranks forget a chunk when they decode it.
        self.saves.save_if_due(self.step)

    def save_soon(self) -> None:
        """Begin a save, for a worker that may stop at any moment.

        Only the state after the last step is queued behind a save that is under way.
        """
        if self.steps_left:
            self.saves.save_if_due(self.step, hurry=True)
        else:
            self.saves.save(self.step)

    def save_now(self) -> None:
        """Save the present state, and wait until it is stored."""
        self.saves.save(self.step)
        self.saves.wait()

    def finish_chunk(self, finisher: Finisher) -> bool:
        """Decode the chunk for the finishing stage, and begin the next one if there is one.

        Return True after the last chunk. From then on, the finishing stage owns the job.
        """
        job, is_last = self.job, not self.steps_left
        job.raise_if_revoked()
        if self._pipe is None:
            self._pipe = finisher.start(job, self.recipe, self._reader.references)
        self._pipe.wait_for_room()
        for stream in self.recipe.decoded_streams:
            with job.timing("decode"), ExitStack() as guardrails:
                if stream == "video":
                    guardrails.enter_context(self._recording_guardrail("frames_guardrail"))
                self._pipe.send(stream, self._group.decode(job.key, stream), is_last)
        job.record_peak_memory(self._group.peak_memory_bytes)
        if is_last:
            self._pipe.close(complete=True)
        else:
            self.begin_chunk()
        return is_last

    def close(self) -> None:
        """Release the inputs, and tell the finishing stage if no more frames will come."""
        self._reader.close()
        self.saves.close()
        if self._pipe:
            self._pipe.close(complete=False)

    def _move_to(self, stepped: Stepped) -> None:
        self.step = stepped.step
        self.job.stepped_at = monotonic()
        self.job.record_work(stepped)

    @contextmanager
    def _recording_guardrail(self, check: str) -> Iterator[None]:
        """Record a guardrail that runs inside the block, once it has given its verdict."""
        try:
            yield
        except GuardrailBlocked:
            self.job.record_check(check)
            raise
        if self.recipe.guardrails:
            self.job.record_check(check)


def step_together(group: RankGroup, steppers: Sequence[Stepper]) -> None:
    """Take one step of each job, and split its time between them by their FLOPs."""
    total_flops = sum(stepper.step_flops for stepper in steppers)
    with ExitStack() as clocks:
        for stepper in steppers:
            clocks.enter_context(stepper.job.holding_replica(stepper.step_flops / total_flops))
            clocks.enter_context(stepper.job.timing("denoise"))
        answers = group.step(*(stepper.job.key for stepper in steppers))
    for stepper, stepped in zip(steppers, answers, strict=True):
        stepper.record_step(stepped)
