"""Rank processes and their supervision.

After any fault all of them are killed: the others may be stuck in a collective, and only fresh
processes are sure to give the same bits as before.
"""

import os
import pickle
import selectors
import signal
import socket
import subprocess
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from ...engine.checkpoint.source import fetch, weight_files
from ...processes import python_command, python_path
from ...spec.errors import CannotServe, ReelqError
from ...spec.plan import GroupPlan
from ..guardrails.policy import require_guardrails_load
from ..hardware import host_memory
from .messages import Channel, Failed, Load, Ready
from .prefetch import prefetching

_TICK_SECONDS = 0.5
COLLECTIVE_SECONDS = 300
"""How long ranks may take to connect and to finish their first collective. A DGX B200 has needed a
minute for one communicator."""
# Denoising and decoding use tensors of unlike sizes; this lets them share memory.
ALLOCATOR = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}


class RanksLost(ReelqError):
    """A rank died, raised or hung. The job may well run on a fresh group."""

    code = "ranks_lost"


class NeighbourLost(RanksLost):
    """The ranks of an elastic node were killed because of a fault elsewhere on it."""


class RanksStuck(ReelqError):
    """A rank cannot be killed, so no fresh group can take its GPU."""

    code = "ranks_lost"


class OutOfMemory(ReelqError):
    """The job does not fit, so another attempt would not either."""

    code = "out_of_memory"


class CollectiveFailed(CannotServe):
    """The ranks cannot exchange data."""

    REMEDY = (
        "On a node whose GPUs share PCIe, set NCCL_P2P_DISABLE=1, and on one with NVSwitch, "
        "NCCL_NVLS_ENABLE=0. In a container, raise --shm-size. NCCL_DEBUG=INFO shows where it stops"
    )

    def __init__(self, cause: str) -> None:
        self.problem = f"The first collective between the GPUs failed: {cause}"
        super().__init__(f"{self.problem}. {self.REMEDY}")


class RankProcesses:
    """The rank processes of one start. Several threads may use them, and take turns on each rank.

    `base_timeout` limits the time for which one may stall inside a message, or outlive SIGKILL.
    """

    ready: Ready
    """What the ranks said of themselves once they were warm."""

    def __init__(self, plan: GroupPlan, base_timeout: float) -> None:
        self.plan, self.base_timeout = plan, base_timeout
        self.children: list[subprocess.Popen[bytes]] = []
        self.is_closed = False
        self._channels: list[Channel] = []
        self._in_use = [threading.Lock() for _ in range(plan.ranks)]
        self._killed = threading.Event()
        self._blame = threading.Lock()
        """The first thread to meet a fault takes this for good. All later faults follow from it."""

    @property
    def alive(self) -> bool:
        if self._killed.is_set() or not self.children:
            return False
        return all(child.poll() is None for child in self.children)

    def any_is_busy(self, ranks: Iterable[int]) -> bool:
        return any(self._in_use[rank].locked() for rank in ranks)

    def start(self) -> None:
        """Download the model if need be, then start the ranks and wait until they are warm."""
        if self.plan.card.guardrails:
            require_guardrails_load()
        folder = fetch(self.plan.card)
        files = weight_files(self.plan.card, folder) if folder else []
        # Reading more than half of the memory could evict the first files before they are loaded.
        with self._starting(), prefetching(files, host_memory() // 2):
            loads = self._spawn_all(folder)
            if len(loads) > 1:
                self._connect(loads)
            self.ready = self._wait_for_start(loads)[0]

    def time_collective(self) -> float:
        """Start two or more ranks with no model, and return the bytes a second that each sends."""
        with closing(self), self._starting():
            return self._connect(self._spawn_all(None))

    def exchange(self, messages: Mapping[int, object], seconds: float, late: str) -> list[Any]:
        """Send these ranks a message each, and return their answers. Any fault kills all ranks.

        `late` completes the error's message about ranks that take longer than `seconds`.
        """
        try:
            with ExitStack() as turns:
                for rank in sorted(messages):
                    turns.enter_context(self._in_use[rank])
                return self._send_and_receive(messages, seconds, late)
        except BaseException as error:
            is_first = self._blame.acquire(blocking=False)
            self.close()
            if self.plan.elastic_ranks and isinstance(error, ReelqError) and not is_first:
                raise NeighbourLost("Its node restarts after a fault on another rank") from None
            raise

    def kill(self) -> None:
        """Stop the ranks now. A call that is waiting for them raises."""
        self._blame.acquire(blocking=False)
        self._killed.set()
        for child in self.children:
            child.kill()

    def close(self) -> None:
        """Kill the ranks and wait until they are gone, since they hold the GPUs until then."""
        self.kill()
        for channel, in_use in zip(self._channels, self._in_use, strict=False):
            with suppress(OSError):  # This ends another thread's wait for a rank that cannot die.
                channel.socket.shutdown(socket.SHUT_RDWR)
            with in_use:
                channel.close()
        for rank, child in enumerate([] if self.is_closed else self.children):
            try:
                child.wait(self.base_timeout)
            except subprocess.TimeoutExpired:
                self.is_closed = True
                raise RanksStuck(
                    f"Rank {rank} (process {child.pid}) is still there {self.base_timeout:.0f} s "
                    "after SIGKILL. Its GPU driver or a mount hangs, so the node may need a reboot"
                ) from None
        self.is_closed = True

    @contextmanager
    def _starting(self) -> Iterator[None]:
        """Turn a fault of the ranks inside the block into a refusal to serve."""
        try:
            yield
        except (RanksLost, OutOfMemory) as error:
            raise CannotServe(f"{self.plan.card.name} did not start. {error.message}") from None

    def _spawn_all(self, folder: Path | None) -> list[Load]:
        """Start the processes, and return the first message for each."""
        with socket.create_server(("127.0.0.1", 0)) as rendezvous:
            port, loads = rendezvous.getsockname()[1], []
            for rank in range(self.plan.ranks):
                hosts_rendezvous = rank == 0 and self.plan.ranks > 1
                listener = rendezvous.fileno() if hosts_rendezvous else None
                self._spawn(listener)
                loads.append(Load(self.plan, folder, rank, port, listener))
        if self._killed.is_set():  # `kill` came before the processes existed.
            self.kill()
        return loads

    def _connect(self, loads: list[Load]) -> float:
        """Have the ranks connect, and return the bytes a second that the slowest one sent.

        The deadline starts once every rank has imported torch, which a slow disk can delay.
        """
        self._wait_for_start(loads)
        late = f"did not answer within {COLLECTIVE_SECONDS:g} s"
        signals = dict.fromkeys(range(len(loads)))
        try:
            rates: list[float] = self.exchange(signals, COLLECTIVE_SECONDS, late)
        except RanksLost as error:
            raise CollectiveFailed(error.message) from None
        return min(rates)

    def _wait_for_start(self, loads: list[Load]) -> list[Any]:
        timeout = self.plan.init_timeout
        late = f"was not ready within {timeout:g} s; raise --init-timeout if the disk is slow"
        return self.exchange(dict(enumerate(loads)), timeout, late)

    def _spawn(self, listener: int | None) -> None:
        ours, theirs = socket.socketpair()
        ours.settimeout(self.base_timeout)  # A rank may freeze halfway through a message.
        inherited = [theirs.fileno()]
        if listener is not None:
            inherited.append(listener)
        with theirs:
            theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 8 << 20)
            self._channels.append(Channel(ours))
            self.children.append(
                subprocess.Popen(
                    python_command(f"{__package__}.main", theirs.fileno()),
                    pass_fds=inherited,
                    stdin=subprocess.DEVNULL,
                    stdout=2,  # The worker's own standard output may be JSON.
                    env=_environment(self.plan),
                    start_new_session=True,
                )
            )

    def _send_and_receive(
        self, messages: Mapping[int, object], seconds: float, late: str
    ) -> list[Any]:
        if self._killed.is_set() or not self.children:
            raise RanksLost("The ranks are not running")
        answers: dict[int, Any] = {}
        rank = 0
        try:
            with selectors.DefaultSelector() as waiting:
                for rank, message in messages.items():
                    self._channels[rank].send(message)
                    waiting.register(self._channels[rank], selectors.EVENT_READ, rank)
                while len(answers) < len(messages):
                    events = waiting.select(min(_TICK_SECONDS, seconds))
                    # Time is counted in ticks and not by the clock. If the whole machine was
                    # frozen for a while, its ranks are then not taken for hung.
                    if not events:
                        seconds -= _TICK_SECONDS
                    if seconds <= 0:
                        silent = sorted(messages.keys() - answers.keys())
                        raise RanksLost(f"Rank {', '.join(map(str, silent))} {late}")
                    # A rank that has answered becomes readable again only by dying.
                    for event, _ in events:
                        rank = event.data
                        answers[rank] = _unless_failed(rank, self._channels[rank].receive())
        except (OSError, EOFError, pickle.UnpicklingError):
            raise RanksLost(f"Rank {rank} {self._how_it_ended(rank)}") from None
        return [answers[rank] for rank in messages]

    def _how_it_ended(self, rank: int) -> str:
        try:
            status = self.children[rank].wait(2)
        except subprocess.TimeoutExpired:
            return "stopped answering"
        if status < 0:
            return f"was killed by signal {-status} ({signal.strsignal(-status)})"
        return f"exited with status {status}"


def _unless_failed(rank: int, answer: object) -> object:
    """Return a rank's answer, or raise the error that it reports."""
    if not isinstance(answer, Failed):
        return answer
    if answer.out_of_memory:
        raise OutOfMemory(
            f"Rank {rank} ran out of memory; the operator can make room with more GPUs to a "
            "replica, or with --enable-layerwise-offload"
        )
    raise RanksLost(f"Rank {rank} failed: {answer.cause}")


def _environment(plan: GroupPlan) -> dict[str, str]:
    loopback = socket.if_indextoname(1)
    defaults = {
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "OMP_NUM_THREADS": str(plan.threads),
        # Threads that spin while idle starve the other ranks where cores are few.
        "OMP_WAIT_POLICY": "PASSIVE",
        **ALLOCATOR,
    }
    return defaults | dict(os.environ) | python_path()
