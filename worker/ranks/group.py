"""A replica's rank processes, and their supervision.

Every command goes to all ranks and waits for all answers, so they stop, pause and resume at the
same step. After any fault the whole group is killed: the others may be stuck in a collective,
and only fresh processes are sure to give the same bits as before.
"""

import os
import pickle
import selectors
import signal
import socket
import subprocess
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from ...engine.checkpoint.source import fetch, weight_files
from ...processes import python_command, python_path
from ...spec.errors import CannotServe, ReelqError
from ...spec.plan import GroupPlan
from ...spec.recipe import Recipe
from ..guardrails.policy import require_guardrails_load
from ..hardware import host_memory
from .allowances import Allowances, screened_texts, screening_seconds
from .messages import (
    Answer,
    Begin,
    Begun,
    Channel,
    Command,
    Decode,
    Drop,
    Failed,
    Load,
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


class RankGroup:
    """The rank processes of one replica.

    Only one thread may use a group at a time, except that any thread may call `kill`. A command
    may take `base_timeout` seconds beyond the allowance for its work.
    """

    ready: Ready
    """What the ranks said of themselves when they last started."""

    def __init__(self, plan: GroupPlan, base_timeout: float = 60) -> None:
        self.plan = plan
        self.peak_memory_bytes = 0
        self.base_timeout = base_timeout
        self.processes: list[subprocess.Popen[bytes]] = []
        self._channels: list[Channel] = []
        self.allowances: dict[str, Allowances] = {}
        """The allowances of each job that is open on the ranks, by its key."""
        self._killed = threading.Event()

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self.processes]

    @property
    def alive(self) -> bool:
        processes = self.processes
        return bool(processes) and all(process.poll() is None for process in processes)

    def start(self) -> None:
        """Download the model if need be, then start fresh ranks and wait until they are warm."""
        self.close()
        self._killed.clear()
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

    def begin(self, key: str, recipe: Recipe, inputs: Mapping[str, NDArray[Any]] | None) -> Begun:
        """Screen the prompts, open a job under that key, and with `inputs` begin a chunk."""
        if recipe.guardrails:
            texts = screened_texts(recipe)
            self._ask(Screen(key, texts), screening_seconds(texts))
        self.allowances[key] = Allowances.estimate(self.plan, recipe)
        return self._ask(Begin(key, recipe, inputs), self.allowances[key].begin)[0]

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
        """Close a job on the ranks, if it is open."""
        if self.allowances.pop(key, None):
            self._ask(Drop(key), 0)

    def kill(self) -> None:
        """Stop the ranks now. A call that is waiting for them raises."""
        self._killed.set()
        for process in self.processes:
            process.kill()

    def close(self) -> None:
        """Kill the ranks and wait until they are gone, since they hold the GPUs until then."""
        self.kill()
        for channel in self._channels:
            channel.close()
        processes = self.processes
        self.processes, self._channels, self.allowances = [], [], {}
        for rank, process in enumerate(processes):
            try:
                process.wait(self.base_timeout)
            except subprocess.TimeoutExpired:
                raise RanksStuck(
                    f"Rank {rank} (process {process.pid}) is still there {self.base_timeout:.0f} s "
                    "after SIGKILL. Its GPU driver or a mount hangs, so the node may need a reboot"
                ) from None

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
            for rank in range(self.plan.layout.gpus):
                hosts_rendezvous = rank == 0 and self.plan.layout.gpus > 1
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
        try:
            rates: list[float] = self._exchange([None] * len(loads), COLLECTIVE_SECONDS, late)
        except RanksLost as error:
            raise CollectiveFailed(error.message) from None
        return min(rates)

    def _wait_for_start(self, loads: list[Load]) -> list[Any]:
        timeout = self.plan.init_timeout
        late = f"was not ready within {timeout:g} s; raise --init-timeout if the disk is slow"
        return self._exchange(loads, timeout, late)

    def _spawn(self, listener: int | None) -> None:
        ours, theirs = socket.socketpair()
        ours.settimeout(self.base_timeout)  # A rank may freeze halfway through a message.
        inherited = [theirs.fileno()]
        if listener is not None:
            inherited.append(listener)
        with theirs:
            theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 8 << 20)
            self._channels.append(Channel(ours))
            self.processes.append(
                subprocess.Popen(
                    python_command(f"{__package__}.main", theirs.fileno()),
                    pass_fds=inherited,
                    stdin=subprocess.DEVNULL,
                    stdout=2,  # The worker's own standard output may be JSON.
                    env=_environment(self.plan),
                    start_new_session=True,
                )
            )

    def _allowances_of(self, key: str) -> Allowances:
        if key not in self.allowances:
            raise RanksLost("The ranks that held this generation are gone")
        return self.allowances[key]

    def _ask(self, command: Command[Answer], allowance: float) -> list[Answer]:
        """Send a command to every rank, and return their answers in the order of the ranks."""
        if not self._channels:
            self.allowances.clear()
            raise RanksLost("The ranks are not running")
        seconds = self.base_timeout + allowance
        allowances = self.allowances.get(command.key)
        late = f"made no progress in {seconds:.0f} s"
        try:
            answers = self._exchange([command] * len(self._channels), seconds, late)
        except OutOfMemory as error:
            if allowances is None:
                raise
            width, height, frames = allowances.recipe.chunk_shape
            fewer = "smaller chunks" if allowances.recipe.chunk_frames else "fewer frames"
            if allowances.recipe.is_causal:
                frames, fewer = allowances.recipe.num_frames, "kv_cache_inference_size"
            raise OutOfMemory(
                f"{width}x{height} with {frames} frames does not fit: ask for a smaller size or "
                f"{fewer}. {error.message}"
            ) from None
        if isinstance(answers[0], Refused):
            raise answers[0].error
        return answers

    def _exchange(self, commands: Sequence[object], seconds: float, late: str) -> list[Any]:
        """Send each rank its own message, and wait for all to answer. Any fault kills the group.

        `late` completes the error's message about ranks that take longer than `seconds`.
        """
        answers: dict[int, Any] = {}
        rank = 0
        try:
            with selectors.DefaultSelector() as waiting:
                for rank, channel in enumerate(self._channels):
                    channel.send(commands[rank])
                    waiting.register(channel, selectors.EVENT_READ, rank)
                while len(answers) < len(commands):
                    events = waiting.select(min(_TICK_SECONDS, seconds))
                    # Time is counted in ticks and not by the clock. If the whole machine was
                    # frozen for a while, its ranks are then not taken for hung.
                    if not events:
                        seconds -= _TICK_SECONDS
                    if seconds <= 0:
                        silent = sorted(set(range(len(commands))) - answers.keys())
                        raise RanksLost(f"Rank {', '.join(map(str, silent))} {late}")
                    # A rank that has answered becomes readable again only by dying.
                    for event, _ in events:
                        rank = event.data
                        answers[rank] = _unless_failed(rank, self._channels[rank].receive())
        except (OSError, EOFError, pickle.UnpicklingError):
            lost = RanksLost(f"Rank {rank} {self._how_it_ended(rank)}")
            self.close()
            raise lost from None
        except BaseException:
            self.close()
            raise
        return [answers[rank] for rank in range(len(commands))]

    def _how_it_ended(self, rank: int) -> str:
        try:
            status = self.processes[rank].wait(2)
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
