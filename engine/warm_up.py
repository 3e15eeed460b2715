"""Makes tiny clips at start-up, which compiles and loads every kernel that a real job will use."""

import numpy as np

from ..spec.request import JobRequest, Lora
from ..spec.resolve import resolve
from .engine import Engine
from .model.linear import has_fp8


def warm_up(engine: Engine) -> None:
    requests = [JobRequest(prompt="warm up", size="64x64", num_frames=5, num_inference_steps=2)]
    if engine.device.type == "cuda":
        everything = {
            "input": "video_" + "0" * 32,
            "num_frames": 9,
            "generate_sound": engine.architecture.sound is not None,
        }
        if has_fp8(engine.device, engine.dtype):
            everything |= {"speedup": ("fp8", "fp8_attention"), "num_inference_steps": 7}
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
    engine.least_fp8_tokens = least_fp8_tokens
