"""Inside a rank: carries out the worker's commands on the engine."""

import os
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ... import __version__
from ...engine import state
from ...engine.chain import Chain
from ...engine.devices import device_name, peak_memory, take_device
from ...engine.engine import Engine
from ...engine.model.attention import backend
from ...engine.parallel.mesh import Mesh
from ...engine.warm_up import warm_up
from ...spec.errors import GuardrailBlocked, GuardrailError, InvalidRequest
from ...spec.forcing import Forced
from ...spec.layout import Layout
from ..guardrails.checker import Guardrails
from ..hardware import return_freed_memory
from .messages import (
    Begin,
    Begun,
    Command,
    Decode,
    Decoded,
    Drop,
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


class Handler:
    """One rank's engine in each of its layouts, with the chain of each job that is open on it."""

    def __init__(self, load: Load, meshes: Mapping[Layout, Mesh]) -> None:
        plan = load.plan
        device = take_device(plan, load.rank)
        if plan.card.guardrails and (load.rank == 0 or plan.elastic_ranks):
            self._guardrails = Guardrails(device)
        forced = Forced.of(plan.card, os.environ)
        self.engine = Engine(plan, load.folder, device, meshes.get(plan.layout))
        self.engine.forced = forced
        self._engines = {plan.layout: self.engine}
        if plan.elastic_ranks:
            self._engines |= {layout: self.engine.in_team(meshes[layout]) for layout in meshes}
        for engine in self._engines.values():
            warm_up(engine)
        self.chains: dict[str, Chain] = {}

    def ready(self) -> Ready:
        device = self.engine.device
        versions = {
            "reelq": __version__,
            "torch": str(torch.__version__),
            "attention": backend(device, self.engine.dtype),
        }
        return Ready(versions, device_name(device))

    def run(self, command: Command[object]) -> object:
        """Carry out a command, and return its answer or `Refused`."""
        try:
            match command:
                case Screen():
                    self._screen(command)
                case Begin() | NextChunk():
                    return self._begin(command)
                case Step():
                    return self._step(command)
                case Save():
                    self._save(command)
                case Restore():
                    return self._restore(command)
                case Decode():
                    return self._decode(command)
                case ReadLatents():
                    return self._read_latents(command)
                case Drop():
                    self._drop(command)
                case _:
                    raise TypeError(f"A rank has no handler for {type(command).__name__}")
        except (GuardrailBlocked, GuardrailError, InvalidRequest) as error:
            return Refused(error)
        return None

    def _screen(self, command: Screen) -> None:
        if _is_first_rank(self._engines[command.layout]):
            self._guardrails.check_texts(command.texts)

    def _begin(self, command: Begin | NextChunk) -> Begun:
        started = time.perf_counter()
        if isinstance(command, Begin):
            self.chains[command.key] = Chain(self._engines[command.layout], command.recipe)
        chain = self.chains[command.key]
        warnings = [] if command.inputs is None else chain.begin_chunk(command.inputs)
        chain.wait()
        return Begun(warnings, time.perf_counter() - started)

    def _step(self, command: Step) -> list[Stepped]:
        started = time.perf_counter()
        chains = [self.chains[key] for key in (command.key, *command.others)]
        chains[0].step(*chains[1:])
        chains[0].wait()
        seconds = time.perf_counter() - started
        return [_progress_of(chain, seconds) for chain in chains]

    def _restore(self, command: Restore) -> Stepped:
        started = time.perf_counter()
        chain = self.chains[command.key]
        chain.load(state.read(command.path, self.engine.device))
        self.engine.synchronize()
        return _progress_of(chain, time.perf_counter() - started)

    def _decode(self, command: Decode) -> Decoded:
        piece = next(self.chains[command.key].decode(command.stream), None)
        if not _is_first_rank(self.chains[command.key].engine):
            piece = None
        elif command.screened and piece is not None:
            generated, piece = piece, self._guardrails.check_frames(piece)
            if self.chains[command.key].recipe.keep_mask:
                changed = (piece != generated).any(axis=-1, keepdims=True)
                piece = np.concatenate([piece, changed.astype(np.uint8)], axis=-1)
        return Decoded(piece, peak_memory(self.engine.device))

    def _read_latents(self, command: ReadLatents) -> NDArray[Any]:
        generation = self.chains[command.key].generation
        assert generation is not None
        return generation.streams["video"].latents.cpu().numpy()

    def _drop(self, command: Drop) -> None:
        if chain := self.chains.pop(command.key, None):
            chain.close()
        if self.engine.device.type == "cpu":
            return_freed_memory()

    def _save(self, command: Save) -> None:
        """Copy the state to the host, and write it in a thread that never uses the device."""
        if not _is_first_rank(self.chains[command.key].engine):
            return

        def write() -> None:
            with _giving_up_on_error(command):
                with command.part.open("r+b") as file:
                    state.write(file, on_host)
                command.part.rename(command.path)

        with _giving_up_on_error(command):
            on_host = state.to_host(self.chains[command.key].state())
            self.engine.synchronize()
            threading.Thread(target=write, daemon=True).start()


def _is_first_rank(engine: Engine) -> bool:
    return engine.mesh.world.rank == 0


def _progress_of(chain: Chain, seconds: float) -> Stepped:
    return Stepped(
        step=chain.steps,
        steps=chain.recipe.steps,
        seconds=seconds,
        computed=chain.computed_steps,
        shared=chain.shared_steps,
        reports=chain.reports,
    )


@contextmanager
def _giving_up_on_error(command: Save) -> Iterator[None]:
    """Log an error in the block and delete the unfinished file, so that only the save is lost."""
    try:
        yield
    except Exception as error:
        with suppress(OSError):
            command.part.unlink()  # If the worker has deleted it, the state is no longer wanted.
            print(f"{command.key}: its state could not be written: {error}", file=sys.stderr)
