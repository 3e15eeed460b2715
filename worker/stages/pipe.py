"""Carries a job's decoded streams from the replica's loop to the thread that writes its files."""

import math
import queue
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any

from numpy.typing import NDArray

from ...spec.job import VIDEO, camera_artifact
from ...spec.recipe import Recipe
from ..revocable import Revoked
from ..running_job import RunningJob

Piece = NDArray[Any]

_POLL_SECONDS = 0.005
_MOST_CAMERA_BYTES = 1 << 30


def clip_streams(recipe: Recipe) -> list[str]:
    """Return the name of the stream of each camera's frames, which is also its artifact's."""
    return [camera_artifact(view.camera) for view in recipe.views] or [VIDEO]


class Pipe:
    """A queue for each stream. It can hold a whole chunk, so the GPUs never wait while decoding.

    The video of a job with `views` is split into a stream for each camera. Their chunk can take
    gigabytes, so the GPUs do wait if the encoders fall far behind.
    """

    def __init__(self, job: RunningJob, recipe: Recipe) -> None:
        self._job, self._recipe = job, recipe
        self._clips = clip_streams(recipe)
        streams = self._clips if recipe.views else recipe.decoded_streams
        self._camera = self._chunk = self._frames_sent = 0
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
        self._wait_for_encoders(most_pieces=0)

    def send(self, stream: str, pieces: Iterable[Piece], is_last: bool) -> None:
        """Add one chunk's part of a stream."""
        for piece in pieces:
            self._job.raise_if_revoked()
            if self._recipe.views:
                self._send_to_camera(piece)
            else:
                self._queues[stream].put(piece)
        self.sent_at = time.perf_counter()
        if is_last and not self._recipe.views:
            self._end(stream)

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

    def _send_to_camera(self, piece: Piece) -> None:
        """Pass a piece on to the camera whose turn it is. Each gives a chunk's frames in turn."""
        self._wait_for_encoders(most_pieces=_MOST_CAMERA_BYTES // piece.nbytes)
        stream, chunk = self._clips[self._camera], self._recipe.chunk(self._chunk)
        self._queues[stream].put(piece)
        self._frames_sent += len(piece)
        if self._frames_sent < chunk.length:
            return
        if chunk.start + chunk.length == self._recipe.num_frames:
            self._end(stream)
        self._camera, self._frames_sent = (self._camera + 1) % len(self._clips), 0
        if self._camera == 0:
            self._chunk += 1

    def _end(self, stream: str) -> None:
        self._finished_streams.add(stream)
        self._queues[stream].put(None)

    def _wait_for_encoders(self, most_pieces: int) -> None:
        frames = [self._queues[name] for name in self._clips if name in self._queues]
        while sum(pieces.qsize() for pieces in frames) > most_pieces:
            # An encoder that fails or hangs has the job revoked, which ends this wait.
            self._job.revoked.wait(_POLL_SECONDS)
            self._job.raise_if_revoked()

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
