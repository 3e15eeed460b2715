"""Inside a rank: carries out the worker's commands on the engine."""

import time
from collections.abc import Iterator
from typing import Any

import torch
from numpy.typing import NDArray

from ... import __version__
from ...engine.devices import device_name, peak_memory, take_device
from ...engine.engine import Engine
from ...engine.generation import Generation
from ...engine.model.attention import backend
from ...engine.parallel.mesh import Mesh
from ...engine.warm_up import warm_up
from ...spec.errors import GuardrailBlocked, GuardrailError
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
        self._generations: dict[str, Generation] = {}
        self._decodes: dict[str, dict[str, Iterator[NDArray[Any]]]] = {}

    def ready(self) -> Ready:
        device = self._engine.device
        versions = {"reelq": __version__, "torch": str(torch.__version__)}
        return Ready(
            versions | {"attention": backend(device, self._engine.dtype)}, device_name(device)
        )

    def run(self, command: Command) -> object:
        try:
            return self._run(command)
        except (GuardrailBlocked, GuardrailError) as error:
            return Withheld(error)

    def _run(self, command: Command) -> object:
        engine, started = self._engine, time.perf_counter()
        leader = engine.mesh.world.rank == 0
        match command:
            case Screen(_, texts):
                if leader:
                    self._guardrails.check_texts(texts)
                return None
            case Begin(key, recipe, inputs):
                generation = self._generations[key] = engine.begin(recipe, inputs)
                engine.synchronize()
                return Begun(generation.warnings, time.perf_counter() - started)
            case Step(key):
                generation = self._generations[key]
                engine.step(generation)
                engine.synchronize()
                steps, seconds = (
                    generation.recipe.num_inference_steps,
                    time.perf_counter() - started,
                )
                return Stepped(generation.step, steps, seconds, generation.computed_steps)
            case Decode(key, stream, screened):
                # Letting go of the generation frees its memory for the decoder.
                if ended := self._generations.pop(key, None):
                    streams = ended.recipe.decoded_streams
                    self._decodes[key] = {name: engine.decode(ended, name) for name in streams}
                    del ended
                chunk = next(self._decodes[key][stream], None)
                if leader and screened and chunk is not None:
                    chunk = self._guardrails.check_frames(chunk)
                return Decoded(chunk if leader else None, peak_memory(engine.device))
            case ReadLatents(key):
                return self._generations[key].streams["video"].latents.cpu().numpy()
            case Drop(key):
                self._generations.pop(key, None)
                self._decodes.pop(key, None)
                if engine.device.type == "cpu":
                    return_freed_memory()
                return None
