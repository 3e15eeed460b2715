"""The middle stage: a job's time on the ranks. The replica's loop advances it step by step."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from ...spec.errors import GuardrailBlocked
from ..attempt import Attempt
from ..ranks.group import RankGroup
from .finish import Finisher
from .prepare import Prepared


class OpenJob:
    """A job whose generation is open on the ranks. It waits there while others are stepped."""

    def __init__(self, attempt: Attempt, prepared: Prepared, group: RankGroup) -> None:
        self.attempt, self.lease, self.recipe = attempt, attempt.lease, prepared.recipe
        self.owed_seconds = 0.0
        """Time that it has earned by being paused, so that interactive jobs cannot starve it."""
        self._group = group
        with attempt.timing("text"), self._screening("prompt_guardrail"):
            attempt.warn(*group.begin(attempt.key, self.recipe, prepared.inputs).warnings)

    @property
    def steps_left(self) -> int:
        return self.recipe.num_inference_steps - self.lease.step

    @property
    def may_be_paused(self) -> bool:
        is_bulk = self.lease.job.priority == "bulk"
        return is_bulk and self.steps_left > 0 and self.owed_seconds <= self.lease.step_seconds

    def step(self) -> None:
        self.lease.require_held()
        with self.attempt.timing("denoise"):
            stepped = self._group.step(self.attempt.key)
        lease = self.lease
        lease.step, lease.step_seconds, lease.stepped_at = (
            stepped.step,
            stepped.seconds,
            monotonic(),
        )
        self.attempt.provenance["computed_steps"] = stepped.computed
        self.owed_seconds = max(self.owed_seconds - stepped.seconds, 0)

    def decode(self, finisher: Finisher) -> None:
        """Pass the decoded streams to the finishing stage, which then owns the attempt."""
        attempt = self.attempt
        self.lease.require_held()
        with (
            finisher.receiving(attempt, self.recipe) as send,
            attempt.timing("decode"),
            self._screening("frames_guardrail"),
        ):
            for stream in self.recipe.decoded_streams:
                send(stream, self._group.decode(attempt.key, stream))
            attempt.provenance["peak_memory_mb"] = round(self._group.peak_memory_bytes / 2**20, 3)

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
