"""Trains the miniature's autoencoder. Run this before `training.transformer`."""

import importlib
from typing import Any

import torch
from torch import Tensor

from .loop import parse_arguments, train
from .painter import Painter

diffusers: Any = importlib.import_module("diffusers")  # Its type stubs lack most methods.
wan: Any = importlib.import_module("diffusers.models.autoencoders.autoencoder_kl_wan")

CHANNELS = 12
_BATCH = 6
_AXES = (0, 2, 3, 4)
# The most noise added to latents, relative to a channel's standard deviation. A decoder that was
# trained on noisy latents tolerates the transformer's errors.
_MOST_NOISE = 0.3


def encode(vae: Any, clips: Tensor) -> Tensor:
    """Encode as `vae.encode` does, with all frames after the first as one chunk, for speed."""
    x = wan.patchify(clips, vae.config.patch_size)
    vae.clear_cache()
    pieces = [vae.encoder(piece, vae._enc_feat_map, [0]) for piece in x.tensor_split([1], dim=2)]
    moments: Tensor = vae.quant_conv(torch.cat(pieces, dim=2))
    vae.clear_cache()
    return moments[:, :CHANNELS].float()


def decode(vae: Any, latents: Tensor) -> Tensor:
    first, rest = vae.post_quant_conv(latents).tensor_split([1], dim=2)
    pieces = [vae.decoder(x, vae._feat_map, [0], first_chunk=x is first) for x in (first, rest)]
    vae.clear_cache()
    clips: Tensor = wan.unpatchify(torch.cat(pieces, dim=2), vae.config.patch_size)
    return clips.float()


def _untrained() -> Any:
    return diffusers.AutoencoderKLWan(
        base_dim=16,
        decoder_base_dim=16,
        z_dim=CHANNELS,
        num_res_blocks=1,
        is_residual=True,
        in_channels=12,
        out_channels=12,
        patch_size=2,
        scale_factor_spatial=16,
    )


def main() -> None:
    arguments = parse_arguments(__doc__, seconds=215)
    painter, batch = Painter(torch.device(arguments.device)), max(1, int(_BATCH * arguments.batch))
    start = arguments.start
    vae = diffusers.AutoencoderKLWan.from_pretrained(start / "vae") if start else _untrained()
    vae.float().to(arguments.device)
    # Without attention the encoder is local, so padding a frame changes only the latents near that
    # edge. Weights that are all zero get no gradient, and so stay zero.
    for name, parameter in vae.encoder.mid_block.attentions.named_parameters():
        if "norm" not in name:
            torch.nn.init.zeros_(parameter)

    def draw(count: int) -> Tensor:
        """Draw clips, of which two thirds wander, since those are the harder ones."""
        wandering = painter.draw(count - count // 3, wandering=True).pixels
        return torch.cat([painter.draw(count // 3).pixels, wandering]) if count > 2 else wandering

    def loss() -> Tensor:
        clips = draw(batch)
        z = encode(vae, clips)
        noise = _MOST_NOISE * torch.rand_like(z[:, :1, :1, :1, :1]) * torch.randn_like(z)
        error = decode(vae, z + noise * z.std(_AXES, keepdim=True)) - clips
        return error.square().mean().sqrt() + error.abs().mean() + 1e-4 * z.square().mean()

    train(vae, [loss], arguments.seconds, arguments.state / "vae.pt")
    with torch.no_grad():
        clips = draw(batch * batch * 4)
        z = encode(vae, clips)
        error = (decode(vae, z).clamp(-1, 1) - clips).square().mean()
        print(f"PSNR on new clips: {10 * (4 / error).log10():.1f} dB")
        # The posterior's variance was never trained, so set it to almost zero.
        vae.quant_conv.weight[CHANNELS:], vae.quant_conv.bias[CHANNELS:] = 0, -30
    vae.register_to_config(latents_mean=z.mean(_AXES).tolist(), latents_std=z.std(_AXES).tolist())
    vae.bfloat16().save_pretrained(arguments.output / "vae")


if __name__ == "__main__":
    main()
