"""Carries a job's decoded streams from the replica's loop to the thread that writes its files."""

import math
import queue
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any

from numpy.typing import NDArray

from ..revocable import Revoked
from ..running_job import RunningJob

Piece = NDArray[Any]

_POLL_SECONDS = 0.005


class Pipe:
    """A queue for each stream. It can hold a whole chunk, so the GPUs never wait while decoding."""

    def __init__(self, job: RunningJob, streams: Iterable[str]) -> None:
        self._job = job
        self._queues = {name: queue.SimpleQueue[Piece | None]() for name in streams}
        self._finished_streams: set[str] = set()
        self._closed, self._complete = threading.Event(), False
        self.streams = {name: self._read(name) for name in self._queues}
        self.sent_at = time.perf_counter()
        """When the latest stream had been decoded."""
        self.idle_seconds = 0.0
        """The time between chunks, in which the writer had nothing new."""

    def wait_for_room(self) -> None:
        """Wait until the encoder has taken the chunk before, so that memory stays bounded."""
        self.idle_seconds += time.perf_counter() - self.sent_at
        frames = self._queues.get("video")
        while frames is not None and not frames.empty():
            # An encoder that fails or hangs has the job revoked, which ends this wait.
            self._job.revoked.wait(_POLL_SECONDS)
            self._job.raise_if_revoked()

    def send(self, stream: str, pieces: Iterable[Piece], is_last: bool) -> None:
        """Add one chunk's part of a stream."""
        for piece in pieces:
            self._job.raise_if_revoked()
            self._queues[stream].put(piece)
        self.sent_at = time.perf_counter()
        if is_last:
            self._finished_streams.add(stream)
            self._queues[stream].put(None)

    def close(self, complete: bool) -> None:
        """End every stream, and say whether the job was decoded whole. Only the first call
        counts."""
        if not self._closed.is_set():
            self._complete = complete
            self._closed.set()
            for pieces in self._queues.values():
                pieces.put(None)

    def wait_until_closed(self) -> bool:
        """Wait for `close`, and return whether the job was decoded whole."""
        self._closed.wait()
        return self._complete

    def _read(self, stream: str) -> Iterator[Piece]:
        while True:
            with self._job.deadline("decode", math.inf):  # The rank group times the decoding.
                piece = self._queues[stream].get()
            if piece is None:
                break
            self._job.raise_if_revoked()
            yield piece
        if stream not in self._finished_streams:
            raise Revoked
