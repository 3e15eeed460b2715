"""The rank processes that the replicas of an elastic node share. Any other replica has its own."""

import threading

from ...spec.plan import GroupPlan
from .bookings import Bookings
from .processes import RankProcesses


class Node:
    """Starts the ranks once for all replicas that ask, and keeps them until the last has left.

    They start and end together, since their process groups are formed only once.
    """

    def __init__(self, plan: GroupPlan, replicas: int = 1) -> None:
        self._plan, self._replicas = plan, replicas
        self.bookings = Bookings(replicas)
        self.processes = RankProcesses(plan, base_timeout=0)  # These never start.
        self._starting = threading.Lock()
        self._left: set[int] = set()

    def replace(self, old: RankProcesses, replica: int, base_timeout: float) -> RankProcesses:
        """Return warm ranks in place of `old`. Another replica may have started them already."""
        self._left.discard(replica)
        with self._starting:
            if self.processes is old or not self.processes.alive:
                self.processes.close()
                self.processes = RankProcesses(self._plan, base_timeout)
                self.processes.start()
            return self.processes

    def leave(self, replica: int) -> bool:
        """Note that a replica needs the ranks no more, and return whether none does."""
        self._left.add(replica)
        return len(self._left) == self._replicas
