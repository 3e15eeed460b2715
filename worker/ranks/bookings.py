"""Which ranks of an elastic node are booked for wide jobs, and which have been lent to them.

The replica that claims a wide job leads it, and books a team. The team's other replicas claim
nothing from then on, and each lends its rank between two steps. A rank serves its bookings in their
order, and a booked replica never books, so no two leaders wait for each other.
"""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

from ...spec.teams import Team

Loan = Literal["wanted", "lent"]


@dataclass(eq=False)
class Booking:
    """A wide job's hold on its team."""

    key: str
    team: Team
    leader: int
    lent_at: dict[int, float] = field(default_factory=dict)
    ended_at: float = math.inf

    @property
    def absent(self) -> set[int]:
        """The ranks that have yet to be lent."""
        return set(self.team.ranks) - {self.leader, *self.lent_at}

    @property
    def gpu_seconds(self) -> float:
        """How long the lent ranks have been held so far, added up."""
        until = min(time.monotonic(), self.ended_at)
        return sum(max(until - since, 0) for since in list(self.lent_at.values()))


class Bookings:
    """What the replicas of a node share in order to form teams."""

    def __init__(self, replicas: int) -> None:
        self.open: list[Booking] = []
        self.woken = [threading.Event() for _ in range(replicas)]
        self.claiming = threading.Lock()


class Seat:
    """One replica's part in the bookings. A replica that is not elastic never has any."""

    def __init__(self, bookings: Bookings, rank: int) -> None:
        self._bookings, self._rank = bookings, rank

    @property
    def loan(self) -> Loan | None:
        """Whether another replica's job wants this one's rank, or has it."""
        booking = self._current
        if booking is None or booking.leader == self._rank:
            return None
        return "lent" if self._rank in booking.lent_at else "wanted"

    def booking_for(self, key: str) -> Booking | None:
        """Return the booking of one of this replica's jobs, if that is wide."""
        booking = self._current
        return booking if booking and booking.key == key else None

    @contextmanager
    def turn_to_claim(self) -> Iterator[bool]:
        """Keep the node's other replicas from claiming, and yield whether this one may."""
        with self._bookings.claiming:
            yield self._current is None

    def book(self, key: str, team: Team) -> Booking:
        """Book a team for a job. Call this in the `turn_to_claim` in which the job was claimed."""
        booking = Booking(key, team, self._rank)
        self._bookings.open.append(booking)
        self._wake_team(booking)
        return booking

    def lend(self) -> None:
        if booking := self._current:
            booking.lent_at.setdefault(self._rank, time.monotonic())
            self._bookings.woken[booking.leader].set()

    def release(self) -> None:
        """End the booking that this replica leads, if there is one."""
        booking = self._current
        if booking and booking.leader == self._rank:
            booking.ended_at = time.monotonic()
            self._bookings.open.remove(booking)
            self._wake_team(booking)

    def wake(self) -> None:
        self._bookings.woken[self._rank].set()

    def wait(self, seconds: float) -> None:
        """Wait for at most that long, until `wake` or a change in one of the rank's bookings."""
        woken = self._bookings.woken[self._rank]
        woken.wait(seconds)
        woken.clear()

    @property
    def _current(self) -> Booking | None:
        own = (booking for booking in list(self._bookings.open) if self._rank in booking.team.ranks)
        return next(own, None)

    def _wake_team(self, booking: Booking) -> None:
        for rank in booking.team.ranks:
            self._bookings.woken[rank].set()
