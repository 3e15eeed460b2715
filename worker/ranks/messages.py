"""What a worker and its ranks say to each other. A rank answers every command once.

Rank 0 means the first of the ranks that work on a job.
"""

import pickle
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from numpy.typing import NDArray

from ...spec.errors import ReelqError
from ...spec.job import SpeedupReports
from ...spec.layout import Layout
from ...spec.plan import GroupPlan
from ...spec.recipe import Recipe

Answer = TypeVar("Answer", covariant=True)


class Channel:
    """Pickled messages over one end of a socket pair, which no other process can reach."""

    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        self._reader = end.makefile("rb")

    def send(self, message: object) -> None:
        # Pickling to a file passes a clip's frames on as they are, where `dumps` would copy them.
        pickle.dump(message, self, protocol=5)

    def write(self, data: bytes) -> None:
        """Send raw bytes. `pickle.dump` calls this."""
        self.socket.sendall(data)

    def receive(self) -> Any:
        return pickle.load(self._reader)

    def fileno(self) -> int:
        return self.socket.fileno()

    def close(self) -> None:
        self._reader.close()
        self.socket.close()


@dataclass(frozen=True)
class Load:
    """The first message to a rank. Its answer is `Ready`, once it has loaded the model."""

    plan: GroupPlan
    folder: Path | None
    rank: int
    port: int
    """The loopback port at which the ranks meet."""
    listener: int | None
    """The descriptor that listens on that port; rank 0 inherits it."""


@dataclass(frozen=True)
class Ready:
    """What a rank says of itself once it is warm."""

    versions: dict[str, str]
    device_name: str


@dataclass(frozen=True)
class Begun:
    """The answer once a chunk is ready for its first step."""

    warnings: list[str]
    seconds: float


@dataclass(frozen=True)
class Stepped:
    """A job's progress after a step. Each count is over all of the job's chunks."""

    step: int
    steps: int
    seconds: float
    computed: int
    """The steps so far that `speedup: cache` did not skip."""
    shared: int
    """The steps so far that shared a pass with another job."""
    reports: SpeedupReports


@dataclass(frozen=True)
class Decoded:
    """The answer with the next piece of a stream."""

    piece: NDArray[Any] | None
    """Only rank 0 sends it. None from rank 0 means that this chunk has no more of the stream.

    Screened frames of a job with a `keep_mask` have a fourth channel, which is 1 where the
    guardrails changed a pixel. The input's pixels must not come back there.
    """
    peak_memory_bytes: int


@dataclass(frozen=True)
class Refused:
    """The answer when the guardrails or the engine refuse a job. The ranks are still in step."""

    error: ReelqError


@dataclass(frozen=True)
class Failed:
    """A rank's last message, after an error. The other ranks may be stuck waiting for it."""

    cause: str
    out_of_memory: bool


@dataclass(frozen=True)
class Command(Generic[Answer]):
    """An order about one job. Each rank gives an `Answer`, or else `Refused` or `Failed`."""

    key: str


@dataclass(frozen=True)
class Screen(Command[None]):
    """Has the first rank of the job's layout show these texts to the guardrails."""

    layout: Layout
    texts: tuple[str, ...]


@dataclass(frozen=True)
class Begin(Command[Begun]):
    """Opens a job, and begins its first chunk unless `inputs` is None."""

    layout: Layout
    """The replica's own, or that of a team on an elastic node."""
    recipe: Recipe
    inputs: Mapping[str, NDArray[Any]] | None


@dataclass(frozen=True)
class NextChunk(Command[Begun]):
    """Begins the next chunk, once every stream of the one before has been decoded."""

    inputs: Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class Step(Command[list[Stepped]]):
    """Takes one step of this job and of the `others`. The answers are in that order."""

    others: tuple[str, ...] = ()


@dataclass(frozen=True)
class Save(Command[None]):
    """Has rank 0 write the present chunk's state into `part`, beside the steps that follow.

    That file must exist. It is renamed to `path` once it is whole, and deleted if that fails.
    """

    part: Path
    path: Path


@dataclass(frozen=True)
class Restore(Command[Stepped]):
    """Moves the chunk that has just begun to a saved state."""

    path: Path


@dataclass(frozen=True)
class Decode(Command[Decoded]):
    """Asks for the next piece of one stream."""

    stream: str
    screened: bool
    """Whether rank 0 passes the piece through the guardrails."""


@dataclass(frozen=True)
class ReadLatents(Command[NDArray[Any]]):
    """Asks for the video's latents as they are now."""


@dataclass(frozen=True)
class Drop(Command[None]):
    """Closes a job, and frees its memory."""
