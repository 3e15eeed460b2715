"""Trains the miniature's transformer by flow matching, and writes the checkpoint."""

import functools
import random
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from reelq.engine.model import rotary
from reelq.engine.model.transformer import Conditioning, GenerationTower, TextTower
from reelq.spec.architecture import Architecture, VaeConfig

from . import checkpoint
from .loop import parse_arguments, train
from .painter import SCENES, Painter
from .scenes import FPS
from .vae import diffusers, encode

_CLIPS = 12_000
# How many samples of a batch have a prompt of each word count. Guidance needs the empty ones.
_MIX = {0: 16, 1: 6, 2: 10, 3: 48, 4: 48}
# The latent frames in successive batches: mostly whole clips, but also images and short clips.
_LENGTHS = (7, 7, 1, 7, 7, 7, 3, 7)
_SHIFT = 2.5


class Examples:
    """Encoded clips and their prompts, grouped by length so that all batches have one shape."""

    def __init__(self, vae: Any, count: int, scale: float) -> None:
        latents, scenes = _encode_clips(vae, count)
        prompts = defaultdict(list)
        for clip, scene in enumerate(scenes):
            for words in _wordings(*SCENES[scene]):
                ids = checkpoint.token_ids(words)
                prompts[len(words)].append([clip, *ids, *[0] * (max(_MIX) - len(words))])
        self._latents = latents
        self._prompts = {n: torch.tensor(rows, device=vae.device) for n, rows in prompts.items()}
        self._mix = {n: max(1, int(size * scale)) for n, size in _MIX.items() if n in prompts}
        marks = len(checkpoint.token_ids([]))
        self.text_lengths = tuple(n + marks for n, size in self._mix.items() for _ in range(size))

    def batch(self) -> tuple[Tensor, Tensor]:
        """Returns latents and token ids. Padding comes last, where causal attention ignores it."""
        picks = []
        for words, size in self._mix.items():
            rows = self._prompts[words]
            picks.append(rows[torch.randint(len(rows), (size,), device=rows.device)])
        chosen = torch.cat(picks)
        return self._latents[chosen[:, 0]], chosen[:, 1:]


@torch.no_grad()
def _encode_clips(vae: Any, count: int) -> tuple[Tensor, list[int]]:
    painter, latents, scenes = Painter(vae.device), [], []
    for start in range(0, count, 200):
        clips, drawn = painter.draw(min(200, count - start))
        latents.append(encode(vae, clips.to(vae.dtype)))
        scenes += drawn.tolist()
    mean, std = latents[0].new_tensor([vae.config.latents_mean, vae.config.latents_std])
    return ((torch.cat(latents).movedim(1, -1) - mean) / std).movedim(-1, 1), scenes


def _wordings(colour: str, shape: str, direction: str, background: str | None) -> list[list[str]]:
    """Five prompts for a scene: an empty one, the usual one twice, a shuffled and a partial one."""
    subject, place = [colour, shape, direction], [background] if background else []
    whole = subject + place
    some = random.sample(subject, random.randint(0 if place else 1, 2)) + place
    return [[], whole, whole, random.sample(whole, len(whole)), some]


class Flow(nn.Module):
    def __init__(self, model: Architecture, examples: Examples) -> None:
        super().__init__()
        self.model, self.examples = model, examples
        self.text = TextTower(model.transformer)
        self.generation = GenerationTower(model.transformer)
        self._rotations: dict[tuple[int, int, int], Tensor] = {}
        nn.init.zeros_(self.generation.modalities.video.proj_out.weight)

    def loss(self, frames: int) -> Tensor:
        clean, ids = self.examples.batch()
        clean, batch = clean[:, :, :frames], len(ids)
        level, chance = torch.rand(2, batch, 1, 1, 1, 1, device=ids.device)
        sigma, noise = _SHIFT * level / (1 + (_SHIFT - 1) * level), torch.randn_like(clean)
        # Some samples keep their first latent frame clean, as in image-to-video. A few keep two.
        given = ((chance < 0.2).int() + (chance < 0.05).int()).clamp(max=frames - 1)
        noisy = torch.arange(frames, device=ids.device)[:, None, None] >= given

        rotation = self._rotation((frames, clean.shape[3], clean.shape[4]), ids.device)
        tokens = rotation.shape[1]
        noisy_tokens = noisy.view(batch, frames, 1).expand(-1, -1, tokens // frames)
        conditioning = Conditioning(
            streams=(("video", tokens),),
            noisy=noisy_tokens.reshape(batch, tokens, 1),
            rotation=rotation,
            text=self.text(ids),
            text_lengths=self.examples.text_lengths,
        )
        tower, latents = self.generation, [clean.lerp(noise, sigma * noisy)]
        x = tower.embed(latents, 1000 * sigma.flatten(), conditioning)
        (velocity,) = tower.unembed(tower(x, conditioning), latents, conditioning)
        error: Tensor = (velocity.float() - (noise - clean)) * noisy
        return error.square().mean()

    def _rotation(self, shape: tuple[int, int, int], device: torch.device) -> Tensor:
        if shape not in self._rotations:
            config, video = self.model.transformer, rotary.video_positions(self.model, shape, FPS)
            each = [rotary.after_text(config, video, n) for n in self.examples.text_lengths]
            self._rotations[shape] = rotary.rotation(config, torch.stack(each).to(device))
        return self._rotations[shape]


def main() -> None:
    arguments = parse_arguments(__doc__, seconds=80)
    random.seed(arguments.seed)
    if not (arguments.output / "vae").is_dir():
        raise SystemExit(f"{arguments.output} has no VAE yet; run python -m training.vae first")
    dtype = torch.float32 if arguments.device == "cpu" else torch.bfloat16
    vae = diffusers.AutoencoderKLWan.from_pretrained(arguments.output / "vae", torch_dtype=dtype)
    model = Architecture(
        transformer=checkpoint.TRANSFORMER,
        vae=VaeConfig.model_validate(dict(vae.config)),
        scheduler=checkpoint.SCHEDULER,
    )
    clips = max(8, int(_CLIPS * arguments.batch**2))
    flow = Flow(model, Examples(vae.to(arguments.device), clips, arguments.batch))
    flow.to(arguments.device)
    losses = {frames: functools.partial(flow.loss, frames) for frames in _LENGTHS}
    cycle = [losses[frames] for frames in _LENGTHS]
    train(flow, cycle, arguments.seconds, arguments.state / "transformer.pt")
    checkpoint.write(arguments.output, flow.text, flow.generation, vae)


if __name__ == "__main__":
    main()
