"""Trains the miniature's transformer by flow matching, and writes the checkpoint."""

import random
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from reelq.engine.checkpoint.loading import load_model
from reelq.engine.checkpoint.source import describe
from reelq.engine.model import rotary
from reelq.engine.model.modalities import ActionDomain, Modality
from reelq.engine.model.transformer import Conditioning, GenerationTower, TextTower
from reelq.engine.parallel.mesh import Mesh
from reelq.spec.actions import DOMAINS, ActionMode
from reelq.spec.architecture import Architecture, VaeConfig
from reelq.spec.plan import GroupPlan

from . import checkpoint
from .examples import Examples, encode_clips
from .loop import Loss, parse_arguments, train
from .scenes import DOMAIN, FPS
from .vae import diffusers

_CROSSING_CLIPS, _WANDERING_CLIPS = 6_000, 16_000
# Where the shape goes is settled at high noise, so controls and actions train more there.
_SHIFT, _SHIFT_WHEN_STEERED = 2.5, 5
_ACTION_WEIGHT = 0.1
_ACTIONS = ActionDomain(DOMAINS[DOMAIN].id)


class _Stream(NamedTuple):
    modality: Modality
    clean: Tensor
    """`[batch, channels, frames, ...]`"""
    given: Tensor | int
    """How many of its first frames are not noised: for all samples, or `[batch, 1]`."""


class Flow(nn.Module):
    """The two towers, with a loss for each mode. Each takes the number of latent frames."""

    def __init__(self, model: Architecture, crossing: Examples, wandering: Examples) -> None:
        super().__init__()
        self.model, self.crossing, self.wandering = model, crossing, wandering
        self.text = TextTower(model.transformer)
        self.generation = GenerationTower(model.transformer)
        self._rotation = cache(self._make_rotation)
        modalities = self.generation.modalities
        assert modalities.actions is not None
        nn.init.zeros_(modalities.video.proj_out.weight)
        nn.init.zeros_(modalities.actions.proj_out.weight)

    def start_from(self, folder: Path) -> None:
        """Take over the weights of a checkpoint, which need not have any for actions."""
        plan = GroupPlan(describe(str(folder.resolve())))
        model = load_model(plan, folder, Mesh(), torch.device("cpu"))
        self.text.load_state_dict(model.text.state_dict())
        self.generation.load_state_dict(model.generation.state_dict(), strict=False)

    def cycle(self) -> list[Loss]:
        """Return the losses of successive batches. Most are of whole clips, and some of shorter."""
        clip = {frames: partial(self.clip, frames) for frames in (1, 3, 7)}
        transfer = {frames: partial(self.transfer, frames) for frames in (3, 7)}
        forward = {frames: partial(self.act, "forward_dynamics", frames) for frames in (5, 7)}
        inverse = {frames: partial(self.act, "inverse_dynamics", frames) for frames in (5, 7)}
        policy = partial(self.act, "policy", 5)
        return [
            *(clip[7], transfer[7], forward[5], inverse[5], clip[7], forward[5]),
            *(clip[1], transfer[7], forward[7], inverse[5], clip[7], policy),
            *(clip[3], transfer[3], forward[5], inverse[7], clip[7], transfer[7]),
        ]

    def clip(self, frames: int) -> Tensor:
        tensors, ids = self.crossing.batch()
        video = _Stream("video", tensors["video"][:, :, :frames], _some_given(ids, frames))
        return self._loss([video], ids, self.crossing, _SHIFT)

    def transfer(self, frames: int) -> Tensor:
        tensors, ids = self.wandering.batch()
        control = _Stream("video", tensors["edge"][:, :, :frames], frames)
        video = _Stream("video", tensors["video"][:, :, :frames], _some_given(ids, frames))
        return self._loss([control, video], ids, self.wandering, _SHIFT_WHEN_STEERED)

    def act(self, mode: ActionMode, frames: int) -> Tensor:
        """Return the loss of a mode with actions. Only under `policy` does the shape follow a
        prompt."""
        examples = self.crossing if mode == "policy" else self.wandering
        tensors, ids = examples.batch()
        given = frames if mode == "inverse_dynamics" else 1
        video = torch.cat(
            [tensors["padded"][:, :, :given], tensors["video"][:, :, given:frames]], 2
        )
        count = self.model.vae.scale_factor_temporal * (frames - 1)
        known = count if mode == "forward_dynamics" else 0
        actions = _Stream(_ACTIONS, tensors["actions"][..., :count], known)
        streams = [_Stream("video", video, given), actions]
        return self._loss(streams, ids, examples, _SHIFT_WHEN_STEERED)

    def _loss(
        self, streams: list[_Stream], ids: Tensor, examples: Examples, shift: float
    ) -> Tensor:
        batch, device = len(ids), ids.device
        level = torch.rand(batch, 1, device=device)
        sigma = shift * level / (1 + (shift - 1) * level)
        shapes = tuple((stream.modality, stream.clean.shape[2:]) for stream in streams)
        counts, rotation = self._rotation(shapes, examples.text_lengths, device)

        latents, targets, masks, noisy_tokens = [], [], [], []
        for (_, clean, given), tokens in zip(streams, counts, strict=True):
            frames, noise = clean.shape[2], torch.randn_like(clean)
            noisy = (torch.arange(frames, device=device) >= given).expand(batch, frames)
            shape = batch, 1, frames, *[1] * (clean.dim() - 3)
            latents.append(clean.lerp(noise, (sigma * noisy).view(shape)))
            targets.append(noise - clean)
            masks.append(noisy.reshape(shape))
            noisy_tokens.append(noisy[..., None].expand(-1, -1, tokens // frames).flatten(1))
        conditioning = Conditioning(
            streams=tuple(zip((stream.modality for stream in streams), counts, strict=True)),
            noisy=torch.cat(noisy_tokens, dim=1)[..., None],
            rotation=rotation,
            text=self.text(ids),
            text_lengths=examples.text_lengths,
        )
        tower = self.generation
        x = tower.embed(latents, 1000 * sigma.flatten(), conditioning)
        velocities = tower.unembed(tower(x, conditioning), latents, conditioning)
        errors = []
        for stream, velocity, target, mask in zip(streams, velocities, targets, masks, strict=True):
            weight = 1 if stream.modality == "video" else _ACTION_WEIGHT
            errors.append(((velocity.float() - target) * mask).square().mean() * weight)
        return torch.stack(errors).sum()

    def _make_rotation(
        self,
        shapes: tuple[tuple[Modality, torch.Size], ...],
        text_lengths: tuple[int, ...],
        device: torch.device,
    ) -> tuple[list[int], Tensor]:
        """Return the token count of each stream, and the rotary embedding of the whole batch."""
        model, config = self.model, self.model.transformer
        streams = []
        for modality, shape in shapes:
            if modality == "video":
                streams.append(rotary.video_positions(model, (shape[0], shape[1], shape[2]), FPS))
            else:
                streams.append(rotary.action_positions(model, range(1, shape[0] + 1), FPS))
        positions = [
            rotary.after_text(config, torch.cat(streams), length) for length in text_lengths
        ]
        return list(map(len, streams)), rotary.rotation(config, torch.stack(positions).to(device))


def _some_given(ids: Tensor, frames: int) -> Tensor:
    """Return how many first latent frames each sample keeps: mostly none, some one, a few two."""
    chance = torch.rand(len(ids), 1, device=ids.device)
    return ((chance < 0.25).int() + (chance < 0.05).int()).clamp(max=frames - 1)


def main() -> None:
    arguments = parse_arguments(__doc__, seconds=260)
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
    vae.to(arguments.device)

    def examples(count: int, wandering: bool) -> Examples:
        tensors = encode_clips(vae, max(2, int(count * arguments.batch**2)), wandering)
        return Examples(tensors, arguments.batch)

    flow = Flow(model, examples(_CROSSING_CLIPS, False), examples(_WANDERING_CLIPS, True))
    if arguments.start:
        flow.start_from(arguments.start)
    flow.to(arguments.device)
    train(flow, flow.cycle(), arguments.seconds, arguments.state / "transformer.pt")
    checkpoint.write(arguments.output, flow.text, flow.generation, vae)


if __name__ == "__main__":
    main()
