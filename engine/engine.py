"""One rank's engine: begin a generation, step it until it is done, then decode its streams.

Every rank of a replica makes the same calls in the same order, and holds the same latents.
"""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray

from ..spec.architecture import EVERY_STEP_IN_FP8, StepPolicy
from ..spec.forcing import Forced
from ..spec.memory import Footprint
from ..spec.plan import GroupPlan
from ..spec.recipe import Recipe
from ..spec.window import Window
from . import approximations, fp8_attention, modes
from .causal.clip import CausalClip
from .causal.history import History
from .causal.passes import Passes
from .causal.rounded import RoundedHistory
from .checkpoint.adapters import load_adapters
from .checkpoint.loading import LoadedModel, load_model
from .denoiser import Denoiser
from .devices import Outbox
from .generation import Generation
from .graphs import GraphRecorder
from .guidance import Predictions
from .model import linear
from .model.cameras import Rig
from .parallel.mesh import Mesh
from .sampling.schedule import make_schedule
from .state import State
from .text.cache import TextCache, TokenIds
from .text.encoder import PendingPrompt, TextEncoder
from .text.tokenizer import open_tokenizer


class Engine:
    """One rank's share of a model, which can run any number of generations in turn."""

    def __init__(
        self, plan: GroupPlan, folder: Path | None, device: torch.device, mesh: Mesh | None = None
    ) -> None:
        """Load this rank's share of the model from `folder`, or random weights if that is None."""
        self.card = plan.card
        self.architecture = plan.card.architecture
        self.device, self.dtype = device, getattr(torch, plan.dtype)
        mesh = mesh or Mesh()
        self.forced = Forced()
        self.least_fp8_tokens = fp8_attention.LEAST_TOKENS
        """A smaller clip attends in BF16, whatever it asks for."""
        self._tokenizer = open_tokenizer(folder, self.architecture.transformer.vocab_size)
        model = load_model(plan, folder, mesh, device)
        self._adapters = load_adapters(plan, model, mesh.tensor)
        self._footprint = Footprint(plan.card, plan.layout, plan.dtype)
        # Short prompts wait for the first step, to share a pass with those of other jobs. HSDP
        # rules that out, since ranks with different prompts must run the text tower equally often.
        self._defers_prompts = plan.max_batch > 1 and mesh.shard.size == 1
        plain_gpu = device.type == "cuda" and plan.layout.gpus == 1 and not plan.layout.offload
        recorder = GraphRecorder(device) if plain_gpu else None
        self._queued: torch.Event | None = None
        self._run_on(mesh, model, TextCache(self._footprint.text_cache), recorder)

    def in_team(self, mesh: Mesh) -> "Engine":
        """Return an engine that shares this lone one's weights, and works with the mesh's ranks.

        It caches no prompts, so it takes no memory between jobs.
        """
        engine = copy.copy(self)
        engine._run_on(mesh, self.model.split_over(mesh), TextCache(0), recorder=None)
        return engine

    def _run_on(
        self, mesh: Mesh, model: LoadedModel, cache: TextCache, recorder: GraphRecorder | None
    ) -> None:
        """Set all that depends on the mesh."""
        self.mesh, self.model, self._recorder = mesh, model, recorder
        self.text = TextEncoder(self._tokenizer, model.text, cache, mesh, self.device)
        self._denoiser = Denoiser(model.generation, self.text, mesh.cfg, recorder)

    @torch.no_grad()
    def begin(
        self,
        recipe: Recipe,
        inputs: modes.Inputs,
        chunk_number: int = 0,
        generator: torch.Generator | None = None,
    ) -> Generation:
        """Encode the prompts and the inputs of one chunk, and draw its initial noise.

        The chunks of one job must share a `generator`.
        """
        chunk = recipe.chunk(chunk_number)
        prompts, warnings = self._tokenize(recipe)
        schedule = make_schedule(self.architecture.scheduler, recipe)
        generator = generator or torch.Generator()
        if chunk.seed is not None:
            generator.manual_seed(chunk.seed)
        context = modes.Context(self.model, chunk, schedule, prompts, generator)
        streams, branches = modes.build(recipe, inputs, context)
        for_text, strategies = self._strategies(recipe, len(schedule.timesteps))
        least_tokens = self._least_fp8_tokens_here
        unused = approximations.find_unused(recipe, streams, branches, self.mesh, least_tokens)
        warnings += [f"speedup {name} has no effect: {reason}" for name, reason in unused.items()]
        pending: list[PendingPrompt] = []
        with linear.using(for_text):
            groups = self._denoiser.prepare(
                streams,
                branches,
                pending if self._defers_prompts else None,
                first_alone="guidance_cache" in recipe.speedups.difference(unused),
                rig=Rig.of(self.architecture, recipe, self.device),
            )
        generation = Generation(
            recipe,
            schedule,
            streams,
            branches,
            groups,
            warnings,
            strategies,
            pending,
            unused=unused,
        )
        approximations.add_to(generation, self.architecture.transformer, self.mesh, self.forced)
        return generation

    @torch.no_grad()
    def begin_causal(self, recipe: Recipe) -> CausalClip:
        """Encode a causal job's prompt, and return what begins and decodes each of its chunks."""
        prompts, warnings = self._tokenize(recipe)
        schedule = make_schedule(self.architecture.scheduler, recipe)
        for_text, strategies = self._strategies(recipe, len(schedule.timesteps))
        with linear.using(for_text):
            text = self.text.encode(prompts)
        window = Window.of(self.architecture, recipe)
        unused, rounded = {}, None
        if "fp8_attention" in recipe.speedups:
            least_tokens = self._least_fp8_tokens_here
            unused = approximations.find_unused_in_history(recipe, window, least_tokens)
            config = self.architecture.transformer
            rounded = RoundedHistory(config, self.mesh, None if unused else least_tokens)
        warnings += [f"speedup {name} has no effect: {reason}" for name, reason in unused.items()]
        assert self.architecture.causal
        twice = self.architecture.causal.text_sink_tokens
        history = History(text, list(map(len, prompts)), twice, window, rounded)
        rig = Rig.of(self.architecture, recipe, self.device)
        passes = Passes(self.model.generation, history, self._recorder, rig)
        clip = CausalClip(self.model, recipe, schedule, strategies, passes, warnings, unused)
        if self._recorder:
            clip.rehearse()
        return clip

    @torch.no_grad()
    def step(self, *generations: Generation) -> None:
        """Queue one denoising step of each generation on the device. `synchronize` waits for it.

        Those that multiply by the same weights share a pass, which may change their rounding.
        """
        passes: dict[object, list[Generation]] = {}
        for generation in generations:
            generation.decide()
            key = generation.linear_strategy if generation.can_share else id(generation)
            passes.setdefault(key, []).append(generation)
        for together in passes.values():
            for generation, predicted in zip(together, self._predict(*together), strict=True):
                generation.advance(predicted)
                if len(together) > 1:
                    generation.shared_steps += 1

    @torch.no_grad()
    def load(self, generation: Generation, state: State) -> None:
        """Move a generation that has just begun to a saved state, from whichever layout."""
        generation.load(state, self._predict)

    def decode(self, generation: Generation, stream_name: str) -> Iterator[NDArray[Any]]:
        """Decode a stream, one piece at a time.

        `video` gives uint8 pieces of `[frames, height, width, 3]`, and every rank must iterate
        over them. Those that the next chunk of a long clip starts from are unrounded float32.
        `sound` gives one float32 piece of `[channels, samples]` in [-1, 1], and
        `actions` one of `[actions, values]` in the model's units.

        The iterator keeps only that stream's latents, so the caller may drop the generation to
        free its memory.
        """
        stream = generation.streams[stream_name]
        return Outbox().send(stream.decoder(stream.latents))

    def synchronize(self) -> None:
        """Wait for the work queued on the device."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def keep_up(self) -> None:
        """Wait only for the work that was queued before the last call, so the device stays busy."""
        if self.device.type == "cuda":
            earlier, self._queued = self._queued, torch.accelerator.current_stream().record_event()
            if earlier is not None:
                earlier.synchronize()

    @property
    def _least_fp8_tokens_here(self) -> int | None:
        """`least_fp8_tokens`, or None if the device cannot attend in FP8."""
        is_available = fp8_attention.is_available(self.device, self.dtype)
        return self.least_fp8_tokens if is_available else None

    def _tokenize(self, recipe: Recipe) -> tuple[list[TokenIds], list[str]]:
        """Return the prompts' tokens, and the warnings that every kind of job can get."""
        prompts, warnings = self.text.tokenize(recipe)
        if "fp8" in recipe.speedups and not linear.has_fp8(self.device, self.dtype):
            warnings.append(
                "speedup fp8 needs bfloat16 on an Ada GPU or newer, whose FP8 kernel passed the "
                "check at start; here it is slower"
            )
        return prompts, warnings

    def _predict(self, *generations: Generation) -> list[Predictions]:
        if predict := generations[0].predict_after_history:
            return [predict(generations[0])]
        for generation in generations:
            generation.count_attention(self.architecture.transformer.num_hidden_layers)
        return self._denoiser.predict(generations)

    def _strategies(
        self, recipe: Recipe, steps: int
    ) -> tuple[linear.Strategy, list[linear.Strategy]]:
        """Return how the linear layers compute in the text tower, and at each step."""
        policy = self.architecture.fp8
        if "fp8" in recipe.speedups:
            policy = policy or (EVERY_STEP_IN_FP8 if recipe.is_causal else StepPolicy())
        elif not linear.has_fp8(self.device, self.dtype):
            policy = None
        adapter, scale = None, 1.0
        if recipe.lora:
            adapter, scale = self._adapters[recipe.lora.sha256], recipe.lora.scale
        text_kind = linear.Fp8 if policy and policy.reasoner == "native" else linear.Plain
        # An adapter that leaves the text tower alone shares the base model's cached prompts.
        for_text = text_kind(adapter, scale) if adapter and adapter.changes_text else text_kind()
        plain, fp8 = linear.Plain(adapter, scale), linear.Fp8(adapter, scale)
        if recipe.is_causal:
            plain = linear.PlainInShortPasses(adapter, scale)
        if recipe.is_causal and self._footprint.fp8_weights:
            fp8 = linear.Fp8InShortPasses(adapter, scale)
        in_fp8 = [policy is not None and policy.is_fp8(step, steps) for step in range(steps)]
        return for_text, [fp8 if is_fp8 else plain for is_fp8 in in_fp8]
