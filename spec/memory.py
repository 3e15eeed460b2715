"""How much of a GPU one rank needs, in bytes, from shapes alone."""

from dataclasses import dataclass, replace
from itertools import pairwise

from .architecture import Architecture, SoundConfig, VaeConfig
from .card import Capacity, ModelCard
from .layout import Layout
from .options import Dtype
from .sizes import frame_size

GIB = 1 << 30
CUDA_CONTEXT = GIB
"""The CUDA context, loaded kernels and library handles take this outside PyTorch's allocator."""
NCCL_COMMUNICATOR = GIB
"""An allowance for NCCL in each group of ranks. Over sockets, a rank's first group took 440 MiB and
each further one 18. NVLink's buffers, which lie on the GPU, are unmeasured."""
TEXT_CACHE_TOKENS = 12_288
"""The KV cache keeps this many prompt tokens across jobs: three prompts of the default limit."""
GUARDRAIL_WEIGHTS = 3 * GIB // 2
"""Qwen3Guard's 0.75B parameters in bfloat16, and RetinaFace. Only rank 0 holds them."""
GUARDRAIL_WORK = GIB
"""An allowance for the face detector on one frame, while the decoder holds its state."""
CAUSAL_CODECS = 1.25
"""A causal job's encoder and decoder together take this many times what the decoder does."""

_ITEM_BYTES = {"bfloat16": 2, "float32": 4}
_FRAGMENTATION = 1.1
# These shares of what decoding takes are the frames that each codec's convolutions keep.
_DECODER_STATES, _ENCODER_STATES = 0.44, 0.15
# Offload leaves room for this many cameras.
_USUAL_CAMERAS = 7


def outside_torch(layout: Layout) -> int:
    """Return what a rank takes of its GPU that PyTorch cannot allocate."""
    degrees = layout.tensor, layout.cfg, layout.ulysses, layout.hsdp
    axes = [degree for degree in degrees if degree > 1]
    if not axes:
        return CUDA_CONTEXT
    # There is one communicator for each axis, and one for all ranks.
    return CUDA_CONTEXT + NCCL_COMMUNICATOR * (len(axes) + 1)


@dataclass(frozen=True)
class Residency:
    """How many blocks of each tower stay on the device under offload."""

    text: int
    generation: int


@dataclass(frozen=True)
class Footprint:
    """The memory that one rank needs for a model in a layout, in bytes."""

    card: ModelCard
    layout: Layout
    dtype: Dtype
    hopper: bool = False
    """Whether the GPU is an H100 or H200, on which the MLP never stores its widest tensor."""
    cameras: int = 1
    """How many views `work` is for, if the model has several cameras."""

    @property
    def weights(self) -> int:
        """The least weights that must be on the GPU. Offload keeps more there if they fit."""
        if self.layout.offload:
            return self._unsplit + 2 * self.block
        gathered = 3 * self.block if self.layout.hsdp > 1 else 0
        shards = 2 * self._layers * self.block // self.layout.hsdp
        return self._unsplit + self._embedding + shards + gathered

    @property
    def block(self) -> int:
        """The weights of one rank's share of one block."""
        item = 1 if self._model.fp8 else self._item_bytes
        return item * self._model.transformer.block_parameters(self.layout.tensor)

    @property
    def work(self) -> int:
        """What the model's default request needs beside the weights, with a full text cache."""
        width, height = frame_size(self.card.defaults.size)
        tokens = self._model.video_tokens(width, height, self.card.defaults.num_frames)
        if self._model.rig:
            tokens *= 2 * self.cameras
        checking = GUARDRAIL_WORK if self.card.guardrails else 0
        peak = max(
            tokens * self._bytes_per_token, width * height * self._bytes_per_pixel + checking
        )
        history = 0
        if causal := self._model.causal:
            peak = width * height * self._bytes_per_pixel * CAUSAL_CODECS + checking
            peak += (self.cameras - 1) * width * height * self._bytes_per_camera_pixel
            frames = causal.window_frames * (1 if causal.mode == "action" else 2)
            tokens = self.cameras * frames * self._model.video_tokens(width, height, 1)
            history = tokens * self._bytes_per_stored_token
        return int(peak * _FRAGMENTATION) + history + self.text_cache

    @property
    def text_cache(self) -> int:
        return TEXT_CACHE_TOKENS * self._bytes_per_stored_token

    @property
    def fp8_weights(self) -> int:
        """The generation tower in FP8, which a causal job keeps unless the layout saves memory."""
        if self._model.fp8 or self.layout.offload or self.layout.hsdp > 1:
            return 0
        return self._layers * self._model.transformer.block_parameters(self.layout.tensor)

    def residency(self, available: int) -> Residency:
        """Count the blocks that fit. The generation tower's go first, since every step runs
        them."""
        # This leaves room for `speedup: fp8` too, which needs less than the unfused MLP does.
        work = replace(self, hopper=False, cameras=_USUAL_CAMERAS if self._model.rig else 1).work
        spare = max(0, available - work - self.weights)
        generation = min(self._layers, spare // self.block)
        spare = max(0, spare - self._layers * self.block - self._embedding)
        return Residency(text=min(self._layers, spare // self.block), generation=generation)

    def capacity(self, replica: str, available: int) -> Capacity:
        """Return what a rank with `available` bytes has left for a job."""
        reserved = self.weights + self.text_cache + (GUARDRAIL_WORK if self.card.guardrails else 0)
        if self.layout.offload:
            resident = self.residency(available)
            reserved += (resident.text + resident.generation) * self.block
            reserved += self._embedding if resident.text else 0
        return Capacity(
            replica=replica,
            memory=available,
            reserved=reserved,
            bytes_per_token=self._bytes_per_token * _FRAGMENTATION,
            bytes_per_pixel=self._bytes_per_pixel * _FRAGMENTATION,
            fp8_factor=1
            if self._model.fp8
            else self._values_per_token(fp8=True) / self._values_per_token(fp8=False),
            bytes_per_stored_token=self._bytes_per_stored_token,
            fp8_weights=self.fp8_weights,
            bytes_per_camera_pixel=self._bytes_per_camera_pixel if self._model.rig else 0,
        )

    def host(self, resident: Residency) -> int:
        """Return the host memory that offload takes, nearly all of which is pinned."""
        streamed = 2 * self._layers - resident.text - resident.generation
        return streamed * self.block + (0 if resident.text else self._embedding)

    @property
    def _model(self) -> Architecture:
        return self.card.architecture

    @property
    def _item_bytes(self) -> int:
        return _ITEM_BYTES[self.dtype]

    @property
    def _layers(self) -> int:
        return self._model.transformer.num_hidden_layers

    @property
    def _embedding(self) -> int:
        return (
            self._item_bytes
            * self._model.transformer.vocab_size
            * self._model.transformer.hidden_size
        )

    @property
    def _unsplit(self) -> int:
        time_embedder = 4 * self._model.transformer.hidden_size**2
        codecs = _vae_parameters(self._model.vae) + _sound_parameters(self._model.sound)
        guardrails = GUARDRAIL_WEIGHTS if self.card.guardrails else 0
        adapters = sum(adapter.parameters for adapter in self.card.adapters)
        return (
            time_embedder
            + self._item_bytes * (codecs + adapters + self._temporary_weights)
            + guardrails
        )

    @property
    def _temporary_weights(self) -> int:
        """The values that are made for one call, by widening FP8 or adding an adapter."""
        config = self._model.transformer
        largest = 2 * config.intermediate_size * config.hidden_size // self.layout.tensor
        values = 0
        if self._model.fp8:
            values += largest
        if self.card.adapters:
            values += largest
        return values

    @property
    def _bytes_per_stored_token(self) -> int:
        """The keys and values of one token, in all layers."""
        config = self._model.transformer
        heads = max(1, config.num_key_value_heads // (self.layout.tensor * self.layout.ulysses))
        return self._layers * 2 * heads * config.head_dim * self._item_bytes

    @property
    def _bytes_per_token(self) -> float:
        rows = 2 / (self.layout.cfg * self.layout.ulysses)  # Guidance has two branches.
        if self._model.rig and not self._model.causal:  # The branches of cameras take turns.
            rows = 1 / self.layout.ulysses
        # An FP8 checkpoint takes both kinds of step.
        return (
            self._item_bytes
            * rows
            * max(self._values_per_token(fp8=False), self._values_per_token(bool(self._model.fp8)))
        )

    def _values_per_token(self, fp8: bool) -> float:
        """Count a token's live values at a block's peak, which is inside its MLP."""
        config, tensor = self._model.transformer, self.layout.tensor
        hidden, inner = config.hidden_size, config.intermediate_size
        projected = (2 if config.gated else 1) * inner
        if fp8:  # The MLP's input and its activation take half as many bytes.
            own = 4.5 * hidden + projected + inner / 2
        elif self.hopper and config.gated and self.dtype == "bfloat16":
            own = 6 * hidden + inner
        else:
            own = 5 * hidden + projected + inner
        # Tensor parallelism also holds the MLP's input and output for every rank's tokens.
        return own / tensor + (2 * hidden if tensor > 1 else 0)

    @property
    def _bytes_per_pixel(self) -> float:
        vae = self._model.vae
        # The convolutions' histories and one chunk take about as much as 64 frames of the decoder's
        # last level, as measured from 720p to 1440p.
        values = vae.decoder_widths[-1] * 64 / (vae.patch_size or 1) ** 2
        return self._item_bytes * values / self.layout.gpus

    @property
    def _bytes_per_camera_pixel(self) -> float:
        """The VAE's states for one camera. The ranks split the decoder's, but not the encoder's."""
        return self._bytes_per_pixel * (_DECODER_STATES + _ENCODER_STATES * self.layout.gpus)


def _vae_parameters(vae: VaeConfig) -> int:
    def residuals(widths: list[int], blocks: int) -> int:
        levels = sum(out * (into + (2 * blocks - 1) * out) for into, out in pairwise(widths))
        return 27 * (levels + 4 * max(widths) ** 2)

    resamplers = sum(22 * width**2 for width in vae.decoder_widths[1:-1])
    encoder = residuals(vae.encoder_widths, vae.num_res_blocks)
    return encoder + residuals(vae.decoder_widths, vae.num_res_blocks + 1) + resamplers


def _sound_parameters(sound: SoundConfig | None) -> int:
    if sound is None:
        return 0
    widths = pairwise(sound.dec_dim * factor for factor in (1, *sound.dec_c_mults))
    levels = zip(widths, sound.dec_strides, strict=True)
    return sum(out * (2 * stride * into + 24 * out) for (out, into), stride in levels)


def gib(count: float) -> str:
    """Write a number of bytes for a message."""
    return f"{count / GIB:.3g} GiB" if count < 100 * GIB else f"{count / GIB:.0f} GiB"
