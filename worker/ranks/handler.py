"""Inside a rank: carries out the worker's commands on the engine."""

import time

import torch

from ... import __version__
from ...engine.chain import Chain
from ...engine.devices import device_name, peak_memory, take_device
from ...engine.engine import Engine
from ...engine.model.attention import backend
from ...engine.parallel.mesh import Mesh
from ...engine.warm_up import warm_up
from ...spec.errors import GuardrailBlocked, GuardrailError, InvalidRequest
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
        self._engine = Engine(plan, load.folder, device, mesh)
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
            case Step(key):
                chain = self._chains[key]
                chain.step()
                engine.synchronize()
                seconds = time.perf_counter() - started
                return Stepped(chain.steps, chain.recipe.steps, seconds, chain.computed_steps)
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
