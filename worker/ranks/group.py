"""The commands by which a replica has its ranks work on jobs.

Every command goes to all of a job's ranks and waits for all answers, so they stop, pause and resume
at the same step.
"""

import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from ...spec.plan import GroupPlan
from ...spec.recipe import Recipe
from .allowances import Allowances, screened_texts, screening_seconds
from .bookings import Seat
from .messages import (
    Answer,
    Begin,
    Begun,
    Command,
    Decode,
    Drop,
    NextChunk,
    ReadLatents,
    Ready,
    Refused,
    Restore,
    Save,
    Screen,
    Step,
    Stepped,
)
from .node import Node
from .processes import OutOfMemory, RankProcesses, RanksLost

_GATHER_POLL_SECONDS = 0.25


class RankGroup:
    """The ranks of one replica. On an elastic `node`, that is the one with the replica's `number`,
    and those that it borrows for a wide job.

    Only one thread may use a group at a time, except that any thread may call `kill`. A command
    may take `base_timeout` seconds beyond the allowance for its work.
    """

    def __init__(
        self, plan: GroupPlan, base_timeout: float = 60, node: Node | None = None, number: int = 0
    ) -> None:
        self.plan = plan
        self.peak_memory_bytes = 0
        self.base_timeout = base_timeout
        self._node, self._number = node or Node(plan), number
        self.seat = Seat(self._node.bookings, number)
        self.processes = self._node.processes
        """The processes that hold this replica's jobs. The node may have replaced them since."""
        self.allowances: dict[str, Allowances] = {}
        """The allowances of each job that is open on the ranks, by its key."""

    @property
    def ready(self) -> Ready:
        return self.processes.ready

    @property
    def pids(self) -> list[int]:
        processes = self._node.processes
        return [] if processes.is_closed else [child.pid for child in processes.children]

    @property
    def alive(self) -> bool:
        return self.processes.alive

    def start(self) -> None:
        """Move to fresh ranks, and wait until they are warm."""
        self.allowances = {}
        self.processes = self._node.replace(self.processes, self._number, self.base_timeout)

    def time_collective(self) -> float:
        """Start two or more ranks with no model, and return the bytes a second that each sends."""
        return RankProcesses(self.plan, self.base_timeout).time_collective()

    def gather(self, key: str) -> None:
        """Wait until the other replicas of a wide job's team have lent their ranks.

        One that has left its rank unused for `base_timeout` is stuck, and is not waited for.
        """
        booking, used_at = self.seat.booking_for(key), time.monotonic()
        while booking and booking.absent and self.alive:
            if self.processes.any_is_busy(booking.absent):
                used_at = time.monotonic()
            elif time.monotonic() - used_at > self.base_timeout:
                return
            self.seat.wait(_GATHER_POLL_SECONDS)

    def begin(self, key: str, recipe: Recipe, inputs: Mapping[str, NDArray[Any]] | None) -> Begun:
        """Screen the prompts, open a job under that key, and with `inputs` begin a chunk."""
        booking = self.seat.booking_for(key)
        layout = booking.team.layout if booking else self.plan.layout
        if recipe.guardrails:
            texts = screened_texts(recipe)
            self._ask(Screen(key, layout, texts), screening_seconds(texts))
        self.allowances[key] = Allowances.estimate(self.plan, recipe)
        return self._ask(Begin(key, layout, recipe, inputs), self.allowances[key].begin)[0]

    def next_chunk(self, key: str, inputs: Mapping[str, NDArray[Any]]) -> Begun:
        """Begin a job's next chunk, once every stream of the one before has been decoded."""
        return self._ask(NextChunk(key, inputs), self._allowances_of(key).begin)[0]

    def step(self, key: str, *others: str) -> list[Stepped]:
        """Take one step of each of these jobs together."""
        jobs = [self._allowances_of(job_key) for job_key in (key, *others)]
        stepped = self._ask(Step(key, others), sum(allowances.step for allowances in jobs))[0]
        # The allowance follows the slowest step, since cached and unguided steps are much quicker.
        for allowances in jobs:
            allowances.slowest_step = max(allowances.slowest_step, stepped[0].seconds)
            allowances.step = 10 * allowances.slowest_step
        return stepped

    def save(self, key: str, part: Path, path: Path) -> None:
        """Begin to write the present chunk's state; see `Save`."""
        self._ask(Save(key, part, path), 0)

    def restore(self, key: str, path: Path) -> Stepped:
        """Move the chunk that has just begun to the state in that file."""
        allowance = 2 * self._allowances_of(key).step  # The step cache runs two steps again.
        return self._ask(Restore(key, path), allowance)[0]

    def decode(self, key: str, stream: str) -> Iterator[NDArray[Any]]:
        """Yield the pieces that the present chunk adds to one stream, after its last step."""
        allowances = self._allowances_of(key)
        command = Decode(key, stream, screened=allowances.recipe.guardrails and stream == "video")
        while True:
            answers = self._ask(command, allowances.decode)
            self.peak_memory_bytes = max(answer.peak_memory_bytes for answer in answers)
            if answers[0].piece is None:
                return
            yield answers[0].piece

    def latents(self, key: str) -> NDArray[Any]:
        """Return the video's latents after the steps so far."""
        return self._ask(ReadLatents(key), 0)[0]

    def drop(self, key: str) -> None:
        """Close a job on the ranks if it is open, and give back any ranks that it has booked."""
        try:
            if self.allowances.pop(key, None):
                self._ask(Drop(key), 0)
        finally:
            if self.seat.booking_for(key):
                self.seat.release()

    def kill(self) -> None:
        """Stop the ranks now, unless other replicas still use them. A call that waits raises."""
        if self._node.leave(self._number):
            self._node.processes.kill()

    def close(self) -> None:
        """Do what `kill` does, and wait until the ranks are gone."""
        self.allowances = {}
        self.seat.release()
        if self._node.leave(self._number):
            self._node.processes.close()

    def _allowances_of(self, key: str) -> Allowances:
        if key not in self.allowances:
            raise RanksLost("The ranks that held this generation are gone")
        return self.allowances[key]

    def _ask(self, command: Command[Answer], allowance: float) -> list[Answer]:
        """Send a command to the job's ranks, and return their answers in order."""
        commands = dict.fromkeys(self._ranks_of(command.key), command)
        seconds = self.base_timeout + allowance
        allowances = self.allowances.get(command.key)
        late = f"made no progress in {seconds:.0f} s"
        try:
            answers = self.processes.exchange(commands, seconds, late)
        except OutOfMemory as error:
            if allowances is None:
                raise
            width, height, frames = allowances.recipe.chunk_shape
            fewer = "smaller chunks" if allowances.recipe.chunk_frames else "fewer frames"
            if allowances.recipe.is_causal:
                frames, fewer = allowances.recipe.num_frames, "kv_cache_inference_size"
            if allowances.recipe.views:
                fewer = "fewer views"
            raise OutOfMemory(
                f"{width}x{height} with {frames} frames does not fit: ask for a smaller size or "
                f"{fewer}. {error.message}"
            ) from None
        if isinstance(answers[0], Refused):
            raise answers[0].error
        return answers

    def _ranks_of(self, key: str) -> range:
        if booking := self.seat.booking_for(key):
            return booking.team.ranks
        return range(self._number, self._number + self.plan.layout.gpus)
