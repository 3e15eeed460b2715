"""The request that a benchmark repeats, as form data that both vLLM-Omni and reelq accept."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from ...spec.errors import InvalidRequest
from ...spec.request import parse_request
from ...spec.resolve import card_to_guess_with, resolve
from .record import Workload

PROMPT = (
    "A yellow robot arm in a bright warehouse lifts a cardboard box from a moving conveyor belt, "
    "turns, and sets it on a wooden pallet, while a forklift passes behind it."
)
NEGATIVE_PROMPT = "A still, blurry or overexposed picture, with flicker, text or warped shapes."
SEEDS = (17, 23, 41)

# These replace the model's own defaults, so that any two benchmarks are comparable.
_DEFAULTS: dict[str, Any] = {
    "prompt": PROMPT,
    "negative_prompt": NEGATIVE_PROMPT,
    "size": "720p",
    "num_frames": 189,
    "fps": 24,
    "num_inference_steps": 35,
    "guardrails": False,
    "use_resolution_template": False,
    "use_duration_template": False,
}
_SHAPE = {"size", "aspect_ratio", "num_frames", "fps", "num_inference_steps"}
_FORM_FIELDS = {"model", "guidance_scale", "flow_shift", "generate_sound", "sound_duration"}


@dataclass(frozen=True)
class Request:
    workload: Workload
    prompt: str
    negative_prompt: str

    @classmethod
    def of(cls, given: dict[str, Any]) -> "Request":
        """Make the request from the fields that the user gave, and the benchmark's defaults."""
        fields = _DEFAULTS | given
        request = parse_request(fields)
        recipe = resolve(request, card_to_guess_with(request))
        if recipe.is_image:
            raise InvalidRequest("num_frames: 1 is an image; this measures clips of 5 or more")
        prompt, negative = fields.pop("prompt"), fields.pop("negative_prompt")
        first_seed = fields.pop("seed", None)
        workload = Workload(
            width=recipe.width,
            height=recipe.height,
            num_frames=recipe.num_frames,
            fps=recipe.fps,
            num_inference_steps=recipe.num_inference_steps,
            fields={name: value for name, value in fields.items() if name not in _SHAPE},
            prompt_sha256=hashlib.sha256(prompt.encode()).hexdigest(),
            negative_prompt_sha256=hashlib.sha256(negative.encode()).hexdigest(),
            seeds=list(SEEDS if first_seed is None else range(first_seed, first_seed + len(SEEDS))),
        )
        return cls(workload, prompt, negative)

    def form(self, seed: int) -> dict[str, str]:
        """Return the form's fields. Those that vLLM-Omni's form lacks go into `extra_params`."""
        work = self.workload
        extra = {name: value for name, value in work.fields.items() if name not in _FORM_FIELDS}
        values = {
            "prompt": self.prompt,
            "negative_prompt": self.negative_prompt,
            "size": f"{work.width}x{work.height}",
            "num_frames": work.num_frames,
            "fps": int(work.fps) if work.fps.is_integer() else work.fps,
            "num_inference_steps": work.num_inference_steps,
            "seed": seed,
            **{name: work.fields[name] for name in sorted(work.fields.keys() - extra)},
            "extra_params": extra,
        }
        return {
            name: value if isinstance(value, str) else json.dumps(value)
            for name, value in values.items()
        }
