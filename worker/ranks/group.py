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
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from ...engine.checkpoint.source import fetch, weight_files
from ...processes import python_command, python_path
from ...spec import cost
from ...spec.errors import CannotServe, ReelqError
from ...spec.plan import GroupPlan
from ...spec.recipe import Recipe
from ...spec.request import MAX_PROMPT_TOKENS
from ..guardrails.policy import require_guardrails_load
from ..hardware import host_memory
from .messages import (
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
    Restore,
    Save,
    Screen,
    Step,
    Stepped,
    Withheld,
)
from .prefetch import prefetching

# These rates are far below those of any real device, so that only a hang misses a deadline.
_SLOWEST_FLOPS = {"cuda": 5e12, "cpu": 2e9}
_SLOWEST_SCREENING = 100  # This is in characters a second. The blocklist's fuzzy matching is slow.
_TICK = 0.5
COLLECTIVE_SECONDS = 60
"""How long ranks may take to connect and to finish their first collective."""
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
        "On a node whose GPUs share PCIe, set NCCL_P2P_DISABLE=1. In a container, raise "
        "--shm-size. NCCL_DEBUG=INFO shows where it stops"
    )

    def __init__(self, cause: str) -> None:
        self.problem = f"The first collective between the GPUs failed: {cause}"
        super().__init__(f"{self.problem}. {self.REMEDY}")


@dataclass
class _Open:
    """An open job, with the seconds that each command on one of its chunks may take."""

    recipe: Recipe
    begin_allowance: float
    step_allowance: float
    decode_allowance: float
    slowest_step: float = 0


class RankGroup:
    """Only one thread may use a group at a time, except that any thread may call `kill`.

    A command may take `patience` seconds beyond the allowance for its work.
    """

    ready: Ready
    """What the ranks said of themselves when they last started."""

    def __init__(self, plan: GroupPlan, patience: float = 60) -> None:
        self.plan = plan
        self.peak_memory_bytes = 0
        self._patience = patience
        self._processes: list[subprocess.Popen[bytes]] = []
        self._channels: list[Channel] = []
        self._open: dict[str, _Open] = {}
        self._killed = threading.Event()

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self._processes]

    @property
    def alive(self) -> bool:
        processes = self._processes
        return bool(processes) and all(process.poll() is None for process in processes)

    def start(self) -> None:
        """Download the model if need be, then start fresh ranks and wait until they are warm."""
        self.close()
        self._killed.clear()
        if self.plan.card.guardrails:
            require_guardrails_load()
        folder = fetch(self.plan.card)
        files = weight_files(self.plan.card, folder) if folder else []
        # More than this could push its own beginning out of the cache before the ranks load it.
        with self._starting(), prefetching(files, host_memory() // 2):
            loads = self._spawn_all(folder)
            if len(loads) > 1:
                self._connect(loads)
            self.ready = self._wait_for_start(loads)[0]

    def time_collective(self) -> float:
        """Start two or more ranks with no model, and return the bytes a second that each sends."""
        with closing(self), self._starting():
            return self._connect(self._spawn_all(None))

    def begin(self, key: str, recipe: Recipe, inputs: Mapping[str, NDArray[Any]]) -> Begun:
        """Screen the prompts, open a job under that key, and begin its first chunk."""
        if recipe.guardrails:
            texts = tuple(filter(None, (recipe.system_prompt, recipe.prompt)))
            self._ask(Screen(key, texts), sum(map(len, texts)) / _SLOWEST_SCREENING)
        model, rate = self.plan.card.architecture, _SLOWEST_FLOPS[self.plan.device]
        characters = max(len(recipe.prompt), len(recipe.negative_prompt))
        text = min(recipe.max_sequence_length or MAX_PROMPT_TOKENS, characters)
        encoded = recipe.actions.canvas if recipe.actions else (recipe.width, recipe.height)
        frames = recipe.input_frames + recipe.chunk_overlap
        frames += len(recipe.controls) * recipe.chunk_shape[2]
        encoding = cost.decode_flops(model, *encoded, frames or 1)
        job = self._open[key] = _Open(
            recipe,
            begin_allowance=(2 * cost.pass_flops(model, text) + encoding) / rate,
            step_allowance=2 * cost.step_flops(model, recipe, text) / rate,
            decode_allowance=cost.decode_flops(model, *recipe.chunk_shape) / rate,
        )
        begun: Begun = self._ask(Begin(key, recipe, inputs), job.begin_allowance)[0]
        return begun

    def next_chunk(self, key: str, inputs: Mapping[str, NDArray[Any]]) -> Begun:
        begun: Begun = self._ask(NextChunk(key, inputs), self._generation(key).begin_allowance)[0]
        return begun

    def step(self, key: str, *others: str) -> list[Stepped]:
        """Take one step of each of these jobs together."""
        jobs = [self._generation(each) for each in (key, *others)]
        allowance = sum(job.step_allowance for job in jobs)
        stepped: list[Stepped] = self._ask(Step(key, others), allowance)[0]
        # The allowance follows the slowest step, since cached and unguided steps are much quicker.
        for job in jobs:
            job.slowest_step = max(job.slowest_step, stepped[0].seconds)
            job.step_allowance = 10 * job.slowest_step
        return stepped

    def save(self, key: str, part: Path, path: Path) -> None:
        """Begin to write the present chunk's state; see `Save`."""
        self._ask(Save(key, part, path), 0)

    def restore(self, key: str, path: Path) -> Stepped:
        # The step cache runs two steps again.
        allowance = 2 * self._generation(key).step_allowance
        stepped: Stepped = self._ask(Restore(key, path), allowance)[0]
        return stepped

    def decode(self, key: str, stream: str) -> Iterator[NDArray[Any]]:
        """The pieces that the present chunk adds to one stream, after its last step."""
        generation = self._generation(key)
        command = Decode(key, stream, screened=generation.recipe.guardrails and stream == "video")
        while True:
            answers = self._ask(command, generation.decode_allowance)
            self.peak_memory_bytes = max(each.peak_memory_bytes for each in answers)
            if answers[0].piece is None:
                return
            yield answers[0].piece

    def latents(self, key: str) -> NDArray[Any]:
        """The video's latents after the steps so far."""
        latents: NDArray[Any] = self._ask(ReadLatents(key), 0)[0]
        return latents

    def drop(self, key: str) -> None:
        if self._open.pop(key, None):
            self._ask(Drop(key), 0)

    def kill(self) -> None:
        """Stop the ranks now. A call that is waiting for them raises."""
        self._killed.set()
        for process in self._processes:
            process.kill()

    def close(self) -> None:
        """Kill the ranks and wait until they are gone, since they hold the GPUs until then."""
        self.kill()
        for channel in self._channels:
            channel.close()
        processes, self._processes, self._channels, self._open = self._processes, [], [], {}
        for rank, process in enumerate(processes):
            try:
                process.wait(self._patience)
            except subprocess.TimeoutExpired:
                raise RanksStuck(
                    f"Rank {rank} (process {process.pid}) is still there {self._patience:.0f} s "
                    "after SIGKILL. Its GPU driver or a mount hangs, so the node may need a reboot"
                ) from None

    @contextmanager
    def _starting(self) -> Iterator[None]:
        try:
            yield
        except (RanksLost, OutOfMemory) as error:
            raise CannotServe(f"{self.plan.card.name} did not start. {error.message}") from None

    def _spawn_all(self, folder: Path | None) -> list[Load]:
        with socket.create_server(("127.0.0.1", 0)) as rendezvous:
            port, loads = rendezvous.getsockname()[1], []
            for rank in range(self.plan.layout.gpus):
                listener = rendezvous.fileno() if rank == 0 < self.plan.layout.gpus - 1 else None
                self._spawn(listener)
                loads.append(Load(self.plan, folder, rank, port, listener))
        if self._killed.is_set():  # `kill` came before the processes existed.
            self.kill()
        return loads

    def _connect(self, loads: list[Load]) -> float:
        """The deadline starts once every rank has imported torch, which a slow disk can delay."""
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
        ours.settimeout(self._patience)  # A rank may freeze halfway through a message.
        with theirs:
            theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 8 << 20)
            self._channels.append(Channel(ours))
            self._processes.append(
                subprocess.Popen(
                    python_command(f"{__package__}.main", theirs.fileno()),
                    pass_fds=[each for each in (theirs.fileno(), listener) if each is not None],
                    stdin=subprocess.DEVNULL,
                    stdout=2,  # The worker's own standard output may be JSON.
                    env=_environment(self.plan),
                    start_new_session=True,
                )
            )

    def _generation(self, key: str) -> _Open:
        if key not in self._open:
            raise RanksLost("The ranks that held this generation are gone")
        return self._open[key]

    def _ask(self, command: Command, allowance: float) -> list[Any]:
        if not self._channels:
            self._open.clear()
            raise RanksLost("The ranks are not running")
        seconds, generation = self._patience + allowance, self._open.get(command.key)
        late = f"made no progress in {seconds:.0f} s"
        try:
            answers = self._exchange([command] * len(self._channels), seconds, late)
        except OutOfMemory as error:
            if generation is None:
                raise
            width, height, frames = generation.recipe.chunk_shape
            fewer = "smaller chunks" if generation.recipe.chunk_frames else "fewer frames"
            raise OutOfMemory(
                f"{width}x{height} with {frames} frames does not fit: ask for a smaller size or "
                f"{fewer}. {error.message}"
            ) from None
        if isinstance(answers[0], Withheld):
            raise answers[0].error
        return answers

    def _exchange(self, commands: Sequence[object], seconds: float, late: str) -> list[Any]:
        answers: dict[int, Any] = {}
        rank = 0
        try:
            with selectors.DefaultSelector() as waiting:
                for rank, channel in enumerate(self._channels):
                    channel.send(commands[rank])
                    waiting.register(channel, selectors.EVENT_READ, rank)
                while len(answers) < len(commands):
                    events = waiting.select(min(_TICK, seconds))
                    # Time is counted in ticks, so that ranks that were frozen with us are not taken
                    # for hung.
                    seconds -= 0 if events else _TICK
                    if seconds <= 0:
                        silent = [str(each) for each in range(len(commands)) if each not in answers]
                        raise RanksLost(f"Rank {', '.join(silent)} {late}")
                    # A rank that has answered becomes readable again only by dying.
                    for rank in (event.data for event, _ in events):
                        answers[rank] = _accepted(rank, self._channels[rank].receive())
        except (OSError, EOFError, pickle.UnpicklingError):
            lost = RanksLost(f"Rank {rank} {self._fate(rank)}")
            self.close()
            raise lost from None
        except BaseException:
            self.close()
            raise
        return [answers[rank] for rank in range(len(commands))]

    def _fate(self, rank: int) -> str:
        try:
            status = self._processes[rank].wait(2)
        except subprocess.TimeoutExpired:
            return "stopped answering"
        if status < 0:
            return f"was killed by signal {-status} ({signal.strsignal(-status)})"
        return f"exited with status {status}"


def _accepted(rank: int, answer: object) -> object:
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
