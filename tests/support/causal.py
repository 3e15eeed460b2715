"""Small causal checkpoints, jobs for them, and a plain reference that has no cache."""

import functools
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from reelq.engine.chain import Chain
from reelq.spec.request import parse_request
from reelq.spec.resolve import resolve
from reelq.spec.upload import Source
from support import checkpoints
from support.actions import pixels
from support.engines import IMAGE, VIDEO, Clip
from support.weights import transformer_tensors

BLOCK = "cosmos3_nano_sim_bimanual"
SIGMAS = [1, 15 / 16, 5 / 6, 5 / 8]
DOMAIN_IDS = {"agibotworld": 15, "camera_pose": 2, "hand_pose": 3}
USED_COLUMNS = {
    "agibotworld": [*range(18), *range(33, 43), 58],
    "camera_pose": list(range(9)),
    "hand_pose": [*range(33), *range(34, 58)],
}
LOW, HIGH = np.linspace(-2, -0.5, 59), np.linspace(0.7, 1.5, 59)
NORMALIZER = "cosmos3_nano_sim_bimanual_action_sources/statistics.json"
_CONDITIONING = {
    "transfer": {"mode": "control_video", "hints": ["edge", "blur", "depth", "seg"]},
    "bimanual": {
        "mode": "action",
        "schema_version": 5,
        "default_embodiment": "agibotworld",
        "embodiments": {name: {"domain_id": number} for name, number in DOMAIN_IDS.items()},
        "normalizer": {"source": {"artifact_path": NORMALIZER}},
    },
}
WIDTH, HEIGHT = 48, 32


def write_checkpoint(kind, parent, **changes):
    """Write Nano's small weights as a causal checkpoint, with `changes` to its block."""
    folder = checkpoints.copy_of("nano", parent)
    block = {
        "schema_version": 1,
        "chunk_size": 1 if kind == "transfer" else 2,
        "window_frames": 4,
        "sink_frames": 1,
        "base_fps": 20,
        "temporal_modality_margin": 100,
        "conditioning": _CONDITIONING[kind],
        "fixed_step_sampler_config": {"sample_type": "sde", "t_list": SIGMAS},
    }
    causal = {"joint_attn_implementation": "three_way", "video_temporal_causal": True}
    checkpoints.edit_json(folder / "transformer/config.json", **causal, **{BLOCK: block | changes})
    pipeline = f"Cosmos3NanoSim{kind.title()}Pipeline"
    checkpoints.edit_json(folder / "model_index.json", _class_name=pipeline)
    scheduler = {"_class_name": "FlowMatchEulerDiscreteScheduler"}
    (folder / "scheduler/scheduler_config.json").write_text(json.dumps(scheduler))
    (folder / NORMALIZER).parent.mkdir()
    (folder / NORMALIZER).write_text(json.dumps({"global": {"q01": [*LOW], "q99": [*HIGH]}}))
    return folder


@functools.cache
def checkpoint(kind):
    return write_checkpoint(kind, checkpoints.checkpoint("nano").parent / kind)


def action_rows(names):
    """Return an action in real units for each of these domains."""
    rows = np.zeros((len(names), 59))
    for row, name in enumerate(names):
        columns = USED_COLUMNS[name]
        rows[row, columns] = np.random.default_rng(row).uniform(-2, 2, len(columns))
    return rows.tolist()


def request_for(kind, frames, **fields):
    request = dict(prompt="Fold the towel.", size=f"{WIDTH}x{HEIGHT}", seed=7)
    if kind == "transfer":
        return request | {"controls": {"edge": {"input": VIDEO}}} | fields
    names = [list(DOMAIN_IDS)[row // 3 % 3] for row in range(frames - 1)]
    actions = dict(action_mode="forward_dynamics", action=action_rows(names), domain_names=names)
    return request | actions | {"input": IMAGE} | fields


def recipe_for(card, frames, source=(WIDTH, HEIGHT), **fields):
    """Each of the request's videos has that many frames."""
    kind = "transfer" if card.architecture.causal.hints else "bimanual"
    request = parse_request(request_for(kind, frames, **fields))
    sources = {
        name: Source(*source, frames, 30) if upload == VIDEO else Source(*source)
        for name, upload in request.inputs.items()
    }
    return resolve(request, card, sources)


def inputs_of(recipe):
    return {
        name: pixels(recipe.num_frames if source.follows_clip else 1, *source.size, seed)
        for seed, (name, source) in enumerate(recipe.inputs.items())
    }


def run(engine, recipe, inputs=None):
    """Return the clip with the latents of all its chunks, and its chain's reports."""
    inputs = inputs or inputs_of(recipe)
    chain, latents, frames = Chain(engine, recipe), [], []
    for chunk in map(recipe.chunk, range(recipe.num_chunks)):
        chain.begin_chunk({name: inputs[name][chunk.start :][: chunk.length] for name in inputs})
        while not chain.generation.done:
            chain.step()
        latents.append(chain.generation.streams["video"].latents)
        frames += chain.decode("video")
    return Clip([], torch.cat(latents, 1).cpu().numpy(), np.concatenate(frames)), chain.reports


class Part(NamedTuple):
    """Tokens that all see each other: a control's frame, a finished frame or a noisy chunk."""

    frame: int
    tokens: torch.Tensor
    positions: torch.Tensor
    valueless: int = 0
    """How many of its first tokens have values of zero."""


class Reference:
    """Computes each velocity from the whole clip so far, in one pass under a dense mask."""

    def __init__(self, folder: Path, recipe, text_ids):
        self.weights, self.recipe, self.text = transformer_tensors(folder), recipe, text_ids
        self.config = json.loads((folder / "transformer/config.json").read_text())
        self.vae = checkpoints.pipeline("nano").vae
        self.mean, self.std = (
            torch.tensor(values).view(-1, 1, 1, 1)
            for values in (self.vae.config.latents_mean, self.vae.config.latents_std)
        )

    @torch.no_grad()
    def clip(self):
        recipe, (given,) = self.recipe, inputs_of(self.recipe).values()
        parts, made = [], []
        if recipe.actions:
            image = self.encode(given)
            parts, total = [self.part(image, 0)], (recipe.num_frames + 2) // 4 + 1
            chunks = [(first, min(2, total - first)) for first in range(1, total, 2)]
        else:
            control = self.encode(np.concatenate([given, given[::-1][: (1 - len(given)) % 4]]))
            chunks = [(first, 1) for first in range(control.shape[1])]
        for first, count in chunks:
            if not recipe.actions:
                parts.append(self.part(control[:, first : first + 1], first))
            made.append(self.denoise(parts, first, count))
            parts += [self.part(made[-1][:, [k]], first + k) for k in range(count)]
        latents = torch.cat(made, 1)
        whole = torch.cat([image, latents], 1) if recipe.actions else latents
        video = self.vae.decode((whole * self.std + self.mean)[None]).sample[0].movedim(0, -1)
        frames = ((video / 2 + 0.5).clamp(0, 1) * 255).round()[: recipe.num_frames]
        return Clip([], latents.numpy(), frames.numpy().astype(np.uint8))

    def encode(self, frames):
        video = torch.tensor(frames).movedim(-1, 0)[None] / 127.5 - 1
        return (self.vae.encode(video).latent_dist.mode()[0] - self.mean) / self.std

    def denoise(self, parts, first, count):
        def noise(seed):
            generator = torch.Generator().manual_seed(self.recipe.seed + seed)
            return torch.randn(8, count, HEIGHT // 16, WIDTH // 16, generator=generator)

        x = noise(first)
        for step, (sigma, target) in enumerate(zip(SIGMAS, [*SIGMAS[1:], 0], strict=True), 1):
            hidden = self.forward([*parts, self.part(x, first, sigma)])[-2 * count :]
            velocity = self.unembed(hidden)
            x = (1 - target) * (x - sigma * velocity) + target * noise(
                1_000_003 * first + 9176 * step
            )
        return x

    def unembed(self, hidden):
        patches = self.linear("proj_out", self.norm("norm_moe_gen", hidden))
        # A frame is one row of two patches, the second of which is half padding.
        return patches.view(-1, 2, 2, 2, 8).permute(4, 0, 2, 1, 3).flatten(3)[..., :3]

    def embed(self, latents, sigma):
        count = latents.shape[1]
        patches = F.pad(latents, (0, 1)).view(8, count, 2, 2, 2).permute(1, 3, 2, 4, 0)
        tokens = self.linear("proj_in", patches.reshape(2 * count, 32))
        if sigma:
            angles = sigma * 10_000 ** -(torch.arange(128) / 128)
            time = self.linear("time_embedder.linear_1", torch.cat([angles.cos(), angles.sin()]))
            tokens = tokens + self.linear("time_embedder.linear_2", F.silu(time))
        return tokens

    def part(self, latents, first, sigma=None):
        count, block, tokens = latents.shape[1], self.config[BLOCK], self.embed(latents, sigma)
        places = [(first + k, 0, column) for k in range(count) for column in range(2)]
        if self.recipe.actions:
            rows = range(4 * first - 4, 4 * (first + count) - 4)
            tokens = torch.cat([torch.stack([self.action(row) for row in rows]), tokens])
            places = [(max(row + 1, 0) / 4, 0, 0) for row in rows] + places
        positions = torch.tensor(places, dtype=torch.float32)
        start = len(self.text) + block["temporal_modality_margin"]
        positions[:, 0] = start + positions[:, 0] * block["base_fps"] / self.recipe.fps
        return Part(first, tokens, positions, 4 if self.recipe.actions and first == 0 else 0)

    def action(self, row):
        given = self.recipe.actions.given
        index = min(max(row, 0), len(given) - 1)
        name = list(DOMAIN_IDS)[index // 3 % 3]
        values, columns = torch.zeros(64), USED_COLUMNS[name]
        if row >= 0:
            scaled = (np.array(given[index]) - (LOW + HIGH) / 2) / ((HIGH - LOW) / 2)
            values[columns] = torch.tensor(np.arcsinh(scaled) / np.arcsinh(1))[columns].float()
        weight = self.weights["action_proj_in.fc.weight"][DOMAIN_IDS[name]].view(64, -1)
        bias = self.weights["action_proj_in.bias.weight"][DOMAIN_IDS[name]]
        return values @ weight + bias + self.weights["action_modality_embed"]

    def mask(self, parts):
        """Return which keys each token sees. The text comes first, and is causal."""
        window, sinks = self.recipe.kv_cache_inference_size, self.recipe.attention_sink_size
        sizes = torch.tensor([len(part.tokens) for part in parts])
        order = torch.arange(len(parts)).repeat_interleave(sizes)
        frame = torch.tensor([part.frame for part in parts]).repeat_interleave(sizes)
        seen = order[None] <= order[:, None]
        if window:
            seen &= (frame[None] < sinks) | (frame[:, None] - frame[None] < window - sinks)
        text = len(self.text)
        mask = torch.ones(text + len(seen), text + len(seen)).tril().bool()
        mask[text:, text:] = seen
        return mask

    def text_positions(self):
        return torch.arange(len(self.text))

    def forward(self, parts):
        text = self.weights["embed_tokens.weight"][list(self.text)]
        video, count = torch.cat([part.tokens for part in parts]), len(text)
        positions = self.text_positions()[:, None].expand(-1, 3)
        positions = torch.cat([positions, *(part.positions for part in parts)])
        # Of the four frequencies, the first and the last are those of time.
        angles = positions[:, [0, 1, 2, 0]] * self.config["rope_theta"] ** -(torch.arange(4) / 4)
        turn, mask = torch.polar(torch.ones_like(angles), angles)[:, None], self.mask(parts)
        for number in range(self.config["num_hidden_layers"]):
            layer = f"layers.{number}."
            of_text = self.heads(layer, text, "", "to_{}", "norm_{}")
            of_video = self.heads(layer, video, "_moe_gen", "add_{}_proj", "norm_added_{}")
            q, k, v = map(torch.cat, zip(of_text, of_video, strict=True))
            q, k = (torch.complex(*x.chunk(2, -1)) * turn for x in (q, k))
            v[count : count + parts[0].valueless] = 0
            k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
            scores = torch.einsum("qhd,khd->hqk", q, k.conj()).real / 8**0.5
            weights = (scores + mask.float().log()).softmax(-1)
            attended = torch.einsum("hqk,khd->qhd", weights, v).flatten(1)
            text = text + self.linear(layer + "self_attn.to_out", attended[:count])
            video = video + self.linear(layer + "self_attn.to_add_out", attended[count:])
            text, video = (
                text + self.mlp(layer, text, ""),
                video + self.mlp(layer, video, "_moe_gen"),
            )
        return video

    def heads(self, layer, x, tower, projection, norm):
        x, layer = self.norm(f"{layer}input_layernorm{tower}", x), layer + "self_attn."
        q, k, v = (self.linear(layer + projection.format(c), x).view(len(x), -1, 8) for c in "qkv")
        return self.norm(layer + norm.format("q"), q), self.norm(layer + norm.format("k"), k), v

    def mlp(self, layer, x, tower):
        x, mlp = self.norm(f"{layer}post_attention_layernorm{tower}", x), f"{layer}mlp{tower}."
        inner = F.silu(self.linear(mlp + "gate_proj", x)) * self.linear(mlp + "up_proj", x)
        return self.linear(mlp + "down_proj", inner)

    def linear(self, name, x):
        return F.linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def norm(self, name, x):
        return F.rms_norm(x, x.shape[-1:], self.weights[f"{name}.weight"], 1e-6)
