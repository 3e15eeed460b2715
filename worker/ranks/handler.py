"""Inside a rank: carries out the worker's commands on the engine."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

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
    Restore,
    Save,
    Screen,
    Step,
    Stepped,
    Withheld,
)


class Handler:
    def __init__(self, load: Load, mesh: Mesh | None) -> None:
        plan = load.plan
        device = take_device(plan, load.rank)
        if plan.card.guardrails and load.rank == 0:
            self._guardrails = Guardrails(device)
        forced = Forced.of(plan.card, os.environ)
        self._engine = Engine(plan, load.folder, device, mesh)
        self._engine.forced = forced
        warm_up(self._engine)
        self._chains: dict[str, Chain] = {}

    def ready(self) -> Ready:
        device = self._engine.device
        versions = {"reelq": __version__, "torch": str(torch.__version__)}
        return Ready(
            versions | {"attention": backend(device, self._engine.dtype)}, device_name(device)
        )

    def run(self, command: Command) -> object:
        try:
            return self._run(command)
        except (GuardrailBlocked, GuardrailError, InvalidRequest) as error:
            return Withheld(error)

    def _run(self, command: Command) -> object:
        engine, started = self._engine, time.perf_counter()
        leader = engine.mesh.world.rank == 0
        match command:
            case Screen(_, texts):
                if leader:
                    self._guardrails.check_texts(texts)
                return None
            case Begin(key, _, inputs) | NextChunk(key, inputs):
                if isinstance(command, Begin):
                    self._chains[key] = Chain(engine, command.recipe)
                warnings = self._chains[key].begin_chunk(inputs)
                engine.synchronize()
                return Begun(warnings, time.perf_counter() - started)
            case Step(key, others):
                chains = [self._chains[each] for each in (key, *others)]
                Chain.step(*chains)
                engine.synchronize()
                return [_progress_of(each, time.perf_counter() - started) for each in chains]
            case Restore(key, path):
                self._chains[key].load(state.read(path, engine.device))
                engine.synchronize()
                return _progress_of(self._chains[key], time.perf_counter() - started)
            case Save():
                if leader:
                    self._save(command)
                return None
            case Decode(key, stream, screened):
                piece = next(self._chains[key].decode(stream), None)
                if leader and screened and piece is not None:
                    piece = self._guardrails.check_frames(piece)
                return Decoded(piece if leader else None, peak_memory(engine.device))
            case ReadLatents(key):
                generation = self._chains[key].generation
                assert generation is not None
                return generation.streams["video"].latents.cpu().numpy()
            case Drop(key):
                if chain_to_drop := self._chains.pop(key, None):
                    chain_to_drop.close()
                if engine.device.type == "cpu":
                    return_freed_memory()
                return None

    def _save(self, command: Save) -> None:
        """Only the copy to the host comes between two steps. The thread never uses the device."""

        def write() -> None:
            with _giving_up_on_error(command):
                with command.part.open("r+b") as file:
                    state.write(file, on_host)
                command.part.rename(command.path)

        with _giving_up_on_error(command):
            on_host = state.to_host(self._chains[command.key].state())
            self._engine.synchronize()
            threading.Thread(target=write, daemon=True).start()


def _progress_of(chain: Chain, seconds: float) -> Stepped:
    work = chain.computed_steps, chain.shared_steps, chain.reports
    return Stepped(chain.steps, chain.recipe.steps, seconds, *work)


@contextmanager
def _giving_up_on_error(command: Save) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        with suppress(OSError):
            command.part.unlink()  # If the worker has deleted it, the state is no longer wanted.
            print(f"{command.key}: its state could not be written: {error}", file=sys.stderr)
