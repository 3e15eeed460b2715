"""Small multi-camera checkpoints, jobs for them, and a reference that uses one dense mask."""

import functools
import math

import numpy as np
import torch

from reelq.engine import state
from reelq.engine.chain import Chain
from reelq.spec.driving import CAMERAS
from reelq.spec.request import parse_request
from reelq.spec.resolve import resolve
from reelq.spec.upload import Source
from support import causal, checkpoints
from support.actions import pixels
from support.causal import HEIGHT, SIGMAS, WIDTH
from support.engines import IMAGE, VIDEO, Clip
from support.resuming import take_step
from support.weights import transformer_tensors, with_tensors

# A camera's row differs from its place in the list of cameras, and from that in a request.
ROWS = {camera: (5 * index + 3) % 12 for index, camera in enumerate(CAMERAS)}
THREE = CAMERAS[5], CAMERAS[0], CAMERAS[8]
_RIG = {"cameras": CAMERAS, "rig_view_embedding": {"num_embeddings": 12, "camera_ids": ROWS}}
_PAST = {"cross_view_past_window_seconds": 0.4}
_BLOCKS = {
    "transfer": _RIG | _PAST | {"inference_defaults": {"guidance": 6, "num_steps": 3, "shift": 5}},
    "sim": _RIG
    | {
        "chunk": {"frames_per_chunk": 3},
        "ring": {"cache_chunks": 2, "sink_chunks": 1},
        "replay": _PAST,
        "prompt": {"text_sink_tokens": 4},
        "mrope": {"base_fps": 30, "temporal_modality_margin": 100},
        "fixed_step_sampler_config": {"t_list": SIGMAS},
    },
}


def write_checkpoint(kind, parent, **changes):
    """Write Nano's small weights as Transfer-Auto or Sim-Auto, with `changes` to its block."""
    tensors = transformer_tensors(checkpoints.checkpoint("nano"))
    generator = torch.Generator().manual_seed(0)
    tensors["rig_view_embed.weight"] = torch.randn(12, 64, generator=generator)
    tensors["lidar_proj_in.weight"] = torch.zeros(64, 8)
    block, pipeline = _BLOCKS[kind] | changes, "Cosmos3MultiviewPipeline"
    config = dict(multiview=block, base_fps=30, unified_3d_mrope_temporal_modality_margin=100)
    if kind == "sim":
        pipeline = "Cosmos3NanoSimAutoPipeline"
        config = dict(joint_attn_implementation="multiview", video_temporal_causal=True)
        config["cosmos3_nano_sim_auto"] = block
    folder = with_tensors(parent, tensors, backbone_type="cosmos3_multiview", **config)
    checkpoints.edit_json(folder / "model_index.json", _class_name=pipeline)
    return folder


@functools.cache
def checkpoint(kind):
    return write_checkpoint(kind, checkpoints.checkpoint("nano").parent / f"{kind}-auto")


def request_for(cameras=THREE, inputs=(), **fields):
    """The captions differ in length. `inputs` has an upload's id for the first cameras."""
    views = [
        {"camera": camera, "prompt": "A wet road" + "!" * 3 * index, "control": VIDEO}
        for index, camera in enumerate(cameras)
    ]
    for view, upload in zip(views, inputs, strict=False):
        view["input"] = upload
    return dict(views=views, size=f"{WIDTH}x{HEIGHT}", seed=7) | fields


def recipe_for(card, frames, rate=30, **fields):
    """Each of the request's videos has that many frames, at that rate."""
    request = parse_request(request_for(**fields))
    sources = {
        name: Source(WIDTH, HEIGHT) if upload == IMAGE else Source(WIDTH, HEIGHT, frames, rate)
        for name, upload in request.inputs.items()
    }
    return resolve(request, card, sources)


def inputs_of(recipe):
    return {
        name: pixels(
            recipe.num_frames if source.follows_clip else source.frames, *source.size, seed
        )
        for seed, (name, source) in enumerate(recipe.inputs.items())
    }


def run(engine, recipe, inputs=None, *, save_to=None, resume_from=None, stop_at=None):
    """Return the clip, with a first axis for the cameras, and the job's warnings.

    With `save_to`, it writes its state after `stop_at` steps. `resume_from` goes on from there.
    """
    inputs, chain = inputs or inputs_of(recipe), Chain(engine, recipe)
    latents, frames = [], []
    for chunk in map(recipe.chunk, range(recipe.num_chunks)):
        own = {name: inputs[name][chunk.start :][: chunk.length] for name in inputs}
        for part in [own] if recipe.is_causal else [{name: own[name]} for name in own]:
            warnings = chain.begin_chunk(part)
        if resume_from and chain.steps < stop_at:
            chain.load(state.read(resume_from, engine.device))
        while not chain.generation.done:
            take_step(chain)
            if save_to and chain.steps == stop_at and engine.mesh.world.rank == 0:
                on_host = state.to_host(chain.state())
                engine.synchronize()
                with save_to.open("wb") as file:
                    state.write(file, on_host)
        latents.append(chain.generation.streams["video"].latents.unflatten(1, (recipe.cameras, -1)))
        frames += chain.decode("video")
    ends = np.cumsum([recipe.cameras * recipe.chunk(n).length for n in range(recipe.num_chunks)])
    chunks = np.split(np.concatenate(frames), ends[:-1])
    by_camera = [part.reshape(recipe.cameras, -1, *part.shape[1:]) for part in chunks]
    made = torch.cat(latents, 2).transpose(0, 1).cpu().numpy()
    return Clip([], made, np.concatenate(by_camera, 1), None, chain.computed_steps), warnings


class Reference(causal.Reference):
    """Computes each velocity from all cameras' tokens so far, in one pass under a dense mask."""

    def __init__(self, folder, recipe, prompts):
        super().__init__(folder, recipe, ())
        self.prompts, self.count = prompts, recipe.cameras

    @torch.no_grad()
    def clip(self):
        recipe, inputs = self.recipe, inputs_of(self.recipe)
        latents = {
            name: self.encode(np.concatenate([given, given[[-1] * ((1 - len(given)) % 4)]]))
            for name, given in inputs.items()
        }
        self.controls = torch.stack([latents[f"views.{n}.control"] for n in range(self.count)])
        clean = torch.zeros_like(self.controls)
        self.given = torch.zeros(self.count, clean.shape[2], dtype=torch.bool)
        for n in range(self.count):
            if f"views.{n}.input" in latents:
                held = list(recipe.condition_frame_indexes_vision)
                clean[n, :, held], self.given[n, held] = latents[f"views.{n}.input"][:, held], True
        made = self.in_chunks(clean) if recipe.is_causal else self.at_once(clean)
        video = self.vae.decode(made * self.std + self.mean).sample.movedim(1, -1)
        frames = ((video / 2 + 0.5).clamp(0, 1) * 255).round()[:, : recipe.num_frames]
        generated = made[:, :, recipe.input_frames :] if recipe.is_causal else made
        return Clip([], generated.numpy(), frames.numpy().astype(np.uint8))

    def at_once(self, clean):
        from diffusers import UniPCMultistepScheduler

        recipe, given = self.recipe, self.given[:, None, :, None, None]
        scheduler = UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=recipe.flow_shift
        )
        scheduler.set_timesteps(sigmas=np.linspace(0.999, 0, recipe.num_inference_steps + 1)[:-1])
        x = torch.where(given, clean, self.noise(0, clean.shape[2]))
        own, negative = self.prompts[: self.count], self.prompts[-1:] * self.count
        for timestep in scheduler.timesteps:
            predict = functools.partial(self.velocity, x, timestep / 1000, noisy=~self.given)
            full, away = predict(own), predict(negative)
            velocity = away + recipe.guidance_scale * (full - away)
            if recipe.transfer.guidance != 1:
                free = predict(own, controlled=False)
                velocity += (recipe.transfer.guidance - recipe.guidance_scale) * (full - free)
            x = torch.where(given, clean, scheduler.step(velocity, timestep, x).prev_sample)
        return x

    def in_chunks(self, clean):
        made, total = clean[:, :, : self.recipe.input_frames], clean.shape[2]
        while (first := made.shape[2]) < total:
            count = min(3 if first else 1, total - first)
            x, noisy = self.noise(first, count), torch.arange(first + count) >= first
            for step, (sigma, target) in enumerate(zip(SIGMAS, [*SIGMAS[1:], 0], strict=True), 1):
                whole = torch.cat([made, x], 2)
                velocity = self.velocity(whole, sigma, self.prompts, noisy.expand(self.count, -1))
                fresh = self.noise(1_000_003 * first + 9176 * step, count)
                x = (1 - target) * (x - sigma * velocity[:, :, first:]) + target * fresh
            made = torch.cat([made, x], 2)
        return made

    def noise(self, seed, frames):
        generator = torch.Generator().manual_seed(self.recipe.seed + seed)
        return torch.randn(8, self.count, frames, 2, 3, generator=generator).transpose(0, 1)

    def velocity(self, video, sigma, prompts, noisy, controlled=True):
        self.captions, self.text = prompts, [token for prompt in prompts for token in prompt]
        self.traits, parts, frames = [], [], video.shape[2]
        start = max(map(len, prompts)) + 100
        for is_video in (False, True) if controlled else (True,):
            for camera, frame in np.ndindex(self.count, frames):
                latents = (video if is_video else self.controls)[camera, :, frame : frame + 1]
                tokens = self.embed(latents, sigma if is_video and noisy[camera, frame] else None)
                row = ROWS[self.recipe.views[camera].camera]
                time = start + frame * 30 / self.recipe.fps
                positions = torch.tensor([[time, 0, 0], [time, 0, 1]])
                tokens = tokens + self.weights["rig_view_embed.weight"][row]
                parts.append(causal.Part(frame, tokens, positions))
                self.traits += [(camera, frame, is_video)] * 2
        hidden = self.forward(parts)[-2 * self.count * frames :]
        return self.unembed(hidden).unflatten(1, (self.count, frames)).transpose(0, 1)

    def text_positions(self):
        return torch.cat([torch.arange(len(caption)) for caption in self.captions])

    def mask(self, parts):
        """Return how often each token counts each key."""
        recipe, places = self.recipe, self.text_positions()
        owner = torch.tensor([n for n, caption in enumerate(self.captions) for _ in caption])
        camera, frame, is_video = torch.tensor(self.traits).T
        same, lag = camera[:, None] == camera, (frame[:, None] - frame) * 4 / recipe.fps
        across = ~same & (is_video[:, None] & is_video).bool() & (lag >= 0) & (lag <= 0.4001)
        seen, of_text = same | across, (camera[:, None] == owner).float()
        if recipe.is_causal:
            chunk = (frame + 2) // 3
            age = chunk[:, None] - chunk
            size, sinks = recipe.kv_cache_inference_size, recipe.attention_sink_size
            newest = (size - sinks - 1) // 3 if size else math.inf
            stored = (age > 0) & ((frame < sinks) | (age <= newest))
            seen &= stored | ((age == 0) & (is_video[:, None] >= is_video))
            seen &= same | (frame[:, None] >= recipe.input_frames)
            of_text[:, places < 4] *= 2
        among_text = (owner[:, None] == owner) & (places[:, None] >= places)
        above = torch.cat([among_text, torch.zeros(len(owner), len(camera))], 1)
        return torch.cat([above, torch.cat([of_text, seen], 1)])
