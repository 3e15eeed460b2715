"""What a worker and its ranks say to each other. Every rank answers every command once."""

import pickle
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from ...spec.errors import ReelqError
from ...spec.plan import GroupPlan
from ...spec.recipe import Recipe
from ...spec.tally import Reports


class Channel:
    """Pickled messages over one end of a socket pair, which no other process can reach."""

    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        self._reader = end.makefile("rb")

    def send(self, message: object) -> None:
        # Pickling to a file passes a clip's frames on as they are, where `dumps` would copy them.
        pickle.dump(message, self, protocol=5)

    def write(self, data: bytes) -> None:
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
    plan: GroupPlan
    folder: Path | None
    rank: int
    port: int
    """The loopback port at which the ranks meet."""
    listener: int | None
    """The descriptor that listens on that port; rank 0 inherits it."""


@dataclass(frozen=True)
class Ready:
    versions: dict[str, str]
    device_name: str


@dataclass(frozen=True)
class Screen:
    """Rank 0 shows these to the guardrails."""

    key: str
    texts: tuple[str, ...]


@dataclass(frozen=True)
class Begin:
    """Opens a job, and begins its first chunk."""

    key: str
    recipe: Recipe
    inputs: Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class NextChunk:
    """Follows once every stream of the chunk before has been decoded."""

    key: str
    inputs: Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class Begun:
    warnings: list[str]
    seconds: float


@dataclass(frozen=True)
class Step:
    """The answer is a `Stepped` for this job, and then one for each of the `others`."""

    key: str
    others: tuple[str, ...] = ()


@dataclass(frozen=True)
class Stepped:
    step: int
    """This and the other counts are over all of the job's chunks."""
    steps: int
    seconds: float
    computed: int
    """Steps so far that `speedup: cache` did not skip."""
    shared: int
    """Steps so far that shared a pass with another job."""
    reports: Reports
    """What the approximations that check themselves add to the provenance."""


@dataclass(frozen=True)
class Save:
    """Rank 0 writes the present chunk's state into `part`, beside the steps that follow.

    That file must exist. It is renamed to `path` once it is whole, and deleted if that fails.
    """

    key: str
    part: Path
    path: Path


@dataclass(frozen=True)
class Restore:
    """Moves the chunk that has just begun to a saved state. The answer is `Stepped`."""

    key: str
    path: Path


@dataclass(frozen=True)
class Decode:
    """Asks for the next piece of one stream."""

    key: str
    stream: str
    screened: bool
    """Whether rank 0 passes the piece through the guardrails."""


@dataclass(frozen=True)
class Decoded:
    piece: NDArray[Any] | None
    """Only rank 0 sends it. None from rank 0 means that this chunk has no more of the stream."""
    peak_memory_bytes: int


@dataclass(frozen=True)
class ReadLatents:
    """Asks for the video's latents as they are now."""

    key: str


@dataclass(frozen=True)
class Drop:
    key: str


@dataclass(frozen=True)
class Withheld:
    """The answer when the guardrails or the engine refuse a job. The ranks are still in step."""

    error: ReelqError


@dataclass(frozen=True)
class Failed:
    """A rank's last message, after an error. The other ranks may be stuck waiting for it."""

    cause: str
    out_of_memory: bool


Command = Screen | Begin | NextChunk | Step | Save | Restore | Decode | ReadLatents | Drop
