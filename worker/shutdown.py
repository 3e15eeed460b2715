"""Whether a replica is stopping, and how long its jobs have left."""

import math
import threading
import time


class Shutdown:
    """A replica's order to stop. Any thread may give it or read it."""

    def __init__(self) -> None:
        self._deadline = math.inf
        self._begun = threading.Event()

    @property
    def has_begun(self) -> bool:
        return self._begun.is_set()

    @property
    def seconds_left(self) -> float:
        """The time until the deadline. It is infinite if every job may run to its end."""
        return self._deadline - time.monotonic()

    def begin(self, deadline: float) -> None:
        """Order the replica to claim no more, and to be rid of its jobs by that monotonic time."""
        self._deadline = deadline
        self._begun.set()

    def sleep(self, seconds: float) -> None:
        """Wait for that long, or until the shutdown begins."""
        self._begun.wait(seconds)
