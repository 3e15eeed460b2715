"""Makes tiny clips at start-up, which compiles and loads every kernel that a real job will use."""

import numpy as np

from ..spec.causal import example_fields
from ..spec.request import JobRequest, Lora
from ..spec.resolve import resolve
from ..spec.speedups import Speedup, Speedups
from . import fp8_attention
from .chain import Chain
from .engine import Engine
from .model.linear import has_fp8
from .proof import prove_kernels


def warm_up(engine: Engine) -> None:
    """Prove the kernels on a GPU, and then run those that are kept. Every rank must call this."""
    if engine.device.type == "cuda":
        prove_kernels(engine)
    in_fp8 = _fp8_speedups(engine)
    requests = [JobRequest(prompt="warm up", size="64x64", num_frames=5, num_inference_steps=2)]
    if engine.device.type == "cuda":
        everything = {
            "input": "video_" + "0" * 32,
            "num_frames": 9,
            "generate_sound": engine.architecture.sound is not None,
        }
        if in_fp8:
            everything |= {"speedup": in_fp8, "num_inference_steps": 7}
        requests.append(requests[0].model_copy(update=everything))
        if engine.card.adapters:
            lora = Lora(name=engine.card.adapters[0].name)
            requests.append(requests[1].model_copy(update={"lora": lora}))
    # Clips this small would otherwise attend in BF16.
    least_fp8_tokens = engine.least_fp8_tokens
    engine.least_fp8_tokens = 0
    for request in requests:
        recipe = resolve(request, engine.card.for_probes())
        frames = np.zeros((recipe.input_frames, recipe.height, recipe.width, 3), np.uint8)
        generation = engine.begin(recipe, {"input": frames})
        # Four steps are enough, since the fourth is the first to run in FP8.
        while not generation.done and generation.step < 4:
            engine.step(generation)
        for name in generation.streams:
            list(engine.decode(generation, name))
    if engine.architecture.causal and engine.device.type == "cuda":
        _make_causal_clip(engine, "none")
        if in_fp8:
            _make_causal_clip(engine, in_fp8)
    engine.least_fp8_tokens = least_fp8_tokens


def _fp8_speedups(engine: Engine) -> tuple[Speedup, ...]:
    names: list[Speedup] = []
    if has_fp8(engine.device, engine.dtype):
        names.append("fp8")
    if fp8_attention.is_available(engine.device, engine.dtype):
        names.append("fp8_attention")
    return tuple(names)


def _make_causal_clip(engine: Engine, speedup: Speedups) -> None:
    fields = example_fields(engine.card, num_frames=17)
    request = JobRequest(prompt="warm up", size="64x64", speedup=speedup, **fields)
    recipe = resolve(request, engine.card)
    chain = Chain(engine, recipe)
    for chunk in map(recipe.chunk, range(recipe.num_chunks)):
        inputs = {}
        for name, source in recipe.inputs.items():
            count = chunk.length if source.follows_clip else source.frames
            inputs[name] = np.zeros((count, *source.size[::-1], 3), np.uint8)
        chain.begin_chunk(inputs)
        for _ in range(recipe.num_inference_steps):
            chain.step()
        list(chain.decode("video"))
    chain.close()
