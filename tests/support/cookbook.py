"""The shapes of the vLLM-Omni requests in NVIDIA's README and audiovisual cookbook, with our own
prompts and inputs, and the two clients that send them there."""

import json
import subprocess

from .samples import image, video

SCENE = {"subjects": [{"description": "A grey arm; two fingers"}], "lighting": "café, 50% dim"}
COMPACT = json.dumps(SCENE, separators=(",", ":"))
SAMPLING = dict(num_inference_steps="35", guidance_scale="6.0", flow_shift="10.0", seed="0")
FULL = dict(size="1280x720", num_frames="189", fps="24", **SAMPLING)
SOUND = dict(generate_sound="true", sound_duration="7.875")
STRUCTURED = dict(prompt=COMPACT, negative_prompt=json.dumps({"artifacts": "smear"}), **FULL)


def extras(**more):
    usual = dict(use_resolution_template=False, use_duration_template=False, guardrails=True)
    return {"extra_params": json.dumps(usual | more)}


PLAIN = dict(prompt="A cart rolls; it stops.", negative_prompt="soft, smeared", **FULL, **extras())
CONTINUED = PLAIN | dict(size="832x480", num_frames="61", fps="10", seed="2222")
CONTINUED |= extras(condition_frame_indexes_vision=[0, 1], condition_video_keep="first")
JPEG, MP4 = ("start.jpg", image(format="JPEG"), "image/jpeg"), ("lead.mp4", video(), "video/mp4")

VIDEOS = {
    "text": (PLAIN, None),
    "structured": (STRUCTURED | extras(), None),
    "sound": (STRUCTURED | extras() | SOUND, None),
    "image": (STRUCTURED | extras(), JPEG),
    "image with sound": (STRUCTURED | extras() | SOUND, JPEG),
    "video": (CONTINUED, MP4),
    "defaults without guardrails": ({"prompt": PLAIN["prompt"]} | extras(guardrails=False), None),
}
"""Each form, and its `input_reference`."""
IMAGE = {
    "prompt": COMPACT,
    **dict(size="1280x720", n=1, num_inference_steps=35, guidance_scale=6.0, flow_shift=10.0),
    "seed": 0,
    "extra_args": {"use_resolution_template": False, "guardrails": True},
}


def small(fields):
    """The same request at a size that a CPU makes at once, and for a pool without guardrails."""
    less = dict(size="64x48", num_frames="9", num_inference_steps="2", sound_duration="0.375")
    fields = {name: less.get(name, value) for name, value in fields.items()}
    if "extra_params" in fields:
        fields["extra_params"] = json.dumps(
            json.loads(fields["extra_params"]) | {"guardrails": False}
        )
    if "extra_args" in fields:
        fields["extra_args"] = fields["extra_args"] | {"guardrails": False}
    return fields


def curl(url, form, *flags):
    strings = [part for item in form.items() for part in ("--form-string", "=".join(item))]
    command = ["curl", "-sS", "--noproxy", "*", "--fail-with-body", "-X", "POST", url]
    return subprocess.run([*command, *strings, *map(str, flags)], capture_output=True)
