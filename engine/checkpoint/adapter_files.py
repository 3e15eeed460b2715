"""Reads a LoRA adapter as its trainer saved it, and checks that it fits the model.

This needs no torch, so a worker refuses a bad adapter before it joins a pool or loads a model.
"""

import hashlib
import json
import math
import re
import struct
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, FiniteFloat, PositiveInt, ValidationError

from ...spec.architecture import TIME_FEATURES, Architecture
from ...spec.card import Adapter
from ...spec.errors import CannotServe
from ...spec.jsontext import brief
from . import framework, hub
from .files import (
    WIDE_DTYPES,
    StoredTensor,
    is_folder,
    open_safetensors,
    optional_json,
    refuse_any,
    stored_tensors,
)

_USUAL_FILES = "adapter_model.safetensors", "pytorch_lora_weights.safetensors"
_PEFT_CONFIG = "adapter_config.json"
# PEFT may put the adapter's own name before `weight`.
_ROLES = {
    "down": re.compile(r"(.+)\.(lora_A(\.[\w-]+)?|lora[._]down)\.weight"),
    "up": re.compile(r"(.+)\.(lora_B(\.[\w-]+)?|lora[._]up)\.weight"),
    "alpha": re.compile(r"(.+)\.alpha"),
}
_ALPHA_HEADERS = "lora_alpha", "alpha", "network_alpha", "ss_network_alpha"
_PEFT_DEFAULT_ALPHA = 8
# PEFT's other initialisations take the adapter's first value out of the base model's weights.
_PLAIN_INITIALISATIONS = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
# With any of these settings, a layer does more than add the product of its two factors.
_VARIANTS = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "alora_invocation_tokens",
    "layer_replication",
    "arrow_config",
    "kasa_config",
)
_NUMBERS = {"F64": "<d", "F32": "<f", "F16": "<e", "I64": "<q", "I32": "<i"}
_NO_PICKLES = "reelq unpickles nothing, so save the adapter as safetensors"


class Factors(NamedTuple):
    """What an adapter adds to one weight: `gain * up @ down`."""

    up: StoredTensor
    down: StoredTensor
    gain: float


class _Config(BaseModel):
    """The settings that decide what the tensors mean, under PEFT's names."""

    r: PositiveInt | None = None
    lora_alpha: FiniteFloat | None = None
    rank_pattern: dict[re.Pattern[str], PositiveInt] | None = None
    alpha_pattern: dict[re.Pattern[str], FiniteFloat] | None = None
    use_rslora: bool = False
    init_lora_weights: bool | str | None = None

    def rank_of(self, layer: str) -> float | None:
        return _by_pattern(self.rank_pattern, layer, self.r)

    def gain(self, layer: str, rank: int, alpha: float | None) -> float:
        """Return the factor on the layer's update. An `alpha` from its own tensor goes first."""
        if alpha is None:
            alpha = _by_pattern(self.alpha_pattern, layer, self.lora_alpha)
        if alpha is None:
            return 1.0
        return alpha / math.sqrt(rank) if self.use_rslora else alpha / rank


def describe_adapter(name: str, source: str, architecture: Architecture) -> Adapter:
    """Check an adapter and return its entry for the card. `source` is a file, folder or hub id."""
    try:
        path = _locate(source)
        factors = read_adapter(path, architecture)
        if not factors:
            raise CannotServe(f"{path} holds no LoRA tensors")
    except CannotServe as error:
        raise CannotServe(f"--lora {name}: {error.message}") from None
    # An update of up to three fused projections is padded with zeros to the rows of all.
    size = sum(3 * math.prod(up.shape) + math.prod(down.shape) for up, down, _ in factors.values())
    return Adapter(name=name, sha256=digest_of(factors), parameters=size, path=str(path))


def read_adapter(path: Path, architecture: Architecture) -> dict[str, Factors]:
    """Return the factors of each layer, by diffusers' name for it. An export may have none."""
    if path.is_dir():
        tensors = [tensor for tensor in framework.export_tensors(path) if ".lora_" in tensor.name]
    else:
        tensors = stored_tensors(path)
    config, shapes = _config_of(path), layer_shapes(architecture)
    layers: defaultdict[str, dict[str, StoredTensor]] = defaultdict(dict)
    problems = []
    for tensor in tensors:
        trained_name, role = _layer_and_role(tensor)
        layer = framework.diffusers_name(framework.with_dots(trained_name))
        if layer not in shapes:
            problems.append(f"{tensor.name} is not a LoRA factor of any of its linear layers")
        elif role in layers[layer]:
            problems.append(f"{tensor.name} is for the same layer as {layers[layer][role].name}")
        else:
            layers[layer][role] = tensor
    for layer, parts in layers.items():
        problems += _misfits(parts, shapes[layer], config)
    refuse_any(f"The adapter in {path} does not fit the model", problems)
    layers.pop("lm_head", None)  # Generating video never uses it.
    return {layer: _factors(layers[layer], config) for layer in sorted(layers)}


def digest_of(factors: Mapping[str, Factors]) -> str:
    """Return a SHA-256 of what the adapter adds, whichever trainer's names its file has."""
    digest = hashlib.sha256()
    for layer, (up, down, gain) in factors.items():
        digest.update(f"{layer} {gain!r} {up.dtype} {down.dtype} {down.shape}".encode())
        digest.update(up.read() + down.read())
    return digest.hexdigest()


def _locate(source: str) -> Path:
    """Return the adapter's safetensors file, or the folder of the export that holds it."""
    path = Path(source).expanduser()
    if not is_folder(str(path)):
        if path.suffix in (".bin", ".pt", ".pth", ".ckpt"):
            raise CannotServe(f"{source} is a pickle. {_NO_PICKLES}")
        if path.is_file():
            return path.absolute()
        if path.suffix == ".safetensors" or not hub.is_on_hub(source):
            raise CannotServe(f"There is no file or folder {source}")
        path = hub.download(source, None, ["*.safetensors", _PEFT_CONFIG], f"hf download {source}")
    if framework.export_config(path) is not None:
        return path.absolute()
    files = [path / name for name in _USUAL_FILES if (path / name).exists()]
    if not files:
        files = sorted(path.glob("*.safetensors"))
    if len(files) == 1:
        return files[0].absolute()
    if files:
        raise CannotServe(f"{path} holds {len(files)} safetensors files; name one, as {files[0]}")
    framework.refuse_training_checkpoint(path.absolute())
    raise CannotServe(f"{path} holds no safetensors file. {_NO_PICKLES}")


def _config_of(path: Path) -> _Config:
    """Read an adapter's settings, which diffusers keeps in its file and other trainers beside
    it."""
    folder = path if path.is_dir() else path.parent
    metadata: dict[str, str] = {}
    if not path.is_dir():
        metadata = open_safetensors(path, "numpy").metadata() or {}
    try:
        values: dict[str, Any] = json.loads(metadata.get("lora_adapter_metadata", "{}"))
        values = {key.removeprefix("transformer."): value for key, value in values.items()}
        if not values:
            values = optional_json(folder / _PEFT_CONFIG)
        if not values:
            values = framework.export_config(folder) or {}
        if values.get("lora_alpha") is None:
            default = _PEFT_DEFAULT_ALPHA if "peft_type" in values else None
            values["lora_alpha"] = _header_alpha(path, metadata) or default
        config = _Config.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        raise CannotServe(f"{path}: its config's {problem['loc'][0]}: {problem['msg']}") from None
    except (ValueError, AttributeError):
        raise CannotServe(f"{path}: its lora_adapter_metadata is not a JSON object") from None
    if config.init_lora_weights not in _PLAIN_INITIALISATIONS:
        raise CannotServe(
            f"{path} was trained with init_lora_weights={config.init_lora_weights}, which changes "
            "the base model's weights; have PEFT convert it to a plain LoRA when it saves it"
        )
    if variants := [key for key in _VARIANTS if values.get(key)]:
        raise CannotServe(f"{path} has {variants[0]}, and reelq runs only plain LoRA")
    return config


def _header_alpha(path: Path, metadata: Mapping[str, str]) -> float | None:
    """Return the alpha that a trainer has left in the file's header, if any."""
    stated = {key: metadata[key] for key in _ALPHA_HEADERS if metadata.get(key, "None") != "None"}
    try:
        alphas = {float(value) for value in stated.values()}
    except ValueError:
        alphas = set()
    if stated and len(alphas) != 1:
        raise CannotServe(
            f"{path}: its header's {brief(stated, 120)} is not one alpha; put the right one in "
            f"an {_PEFT_CONFIG} beside it, as lora_alpha"
        )
    return alphas.pop() if alphas else None


def layer_shapes(architecture: Architecture) -> dict[str, tuple[int, int]]:
    """Return the outputs and inputs of every linear layer that an adapter can change."""
    config = architecture.transformer
    hidden, inner, patch = config.hidden_size, config.intermediate_size, config.patch_latent_dim
    queries = config.num_attention_heads * config.head_dim
    keys = config.num_key_value_heads * config.head_dim
    block = {}
    for part, width in (("q", queries), ("k", keys), ("v", keys)):
        block[f"self_attn.to_{part}"] = block[f"self_attn.add_{part}_proj"] = width, hidden
    block["self_attn.to_out"] = block["self_attn.to_add_out"] = hidden, queries
    for mlp in ("mlp", "mlp_moe_gen"):
        block |= {f"{mlp}.up_proj": (inner, hidden), f"{mlp}.down_proj": (hidden, inner)}
        if config.gated:
            block[f"{mlp}.gate_proj"] = inner, hidden
    shapes = {
        f"layers.{layer}.{name}": shape
        for layer in range(config.num_hidden_layers)
        for name, shape in block.items()
    }
    if sound := config.sound_dim:
        shapes |= {"audio_proj_in": (hidden, sound), "audio_proj_out": (sound, hidden)}
    return shapes | {
        "proj_in": (hidden, patch),
        "proj_out": (patch, hidden),
        "time_embedder.linear_1": (hidden, TIME_FEATURES),
        "time_embedder.linear_2": (hidden, hidden),
        "lm_head": (config.vocab_size, hidden),
    }


def _layer_and_role(tensor: StoredTensor) -> tuple[str, str]:
    """Return the layer as PEFT named it, and the tensor's role. Both are empty for a non-LoRA
    one."""
    # PEFT and diffusers each put a prefix before that name when they save.
    name = re.sub(r"^(.*?base_model\.model\.|transformer\.)", "", tensor.name)
    for role, pattern in _ROLES.items():
        if match := pattern.fullmatch(name):
            return match[1], role
    return "", ""


def _misfits(
    parts: Mapping[str, StoredTensor], shape: tuple[int, int], config: _Config
) -> Iterator[str]:
    """Yield each way in which one layer's tensors do not fit a weight of this shape."""
    up, down, alpha = parts.get("up"), parts.get("down"), parts.get("alpha")
    if up is None or down is None:
        yield f"{next(iter(parts.values())).name} lacks its {'lora_A' if up else 'lora_B'}"
        return
    stored_rank = down.shape[0] if down.shape else 1
    rank = config.rank_of(_layer_and_role(down)[0]) or max(stored_rank, 1)
    for tensor, expected in ((down, [rank, shape[1]]), (up, [shape[0], rank])):
        if tensor.shape != expected:
            yield f"{tensor.name} has shape {tensor.shape}, not {expected}"
        elif tensor.dtype not in WIDE_DTYPES:
            yield f"{tensor.name} is {tensor.dtype}, not BF16, F16 or F32"
    if alpha and not math.isfinite(_number(alpha)):
        yield f"{alpha.name} is not one finite number"


def _factors(parts: Mapping[str, StoredTensor], config: _Config) -> Factors:
    up, down = parts["up"], parts["down"]
    alpha = _number(parts["alpha"]) if "alpha" in parts else None
    return Factors(up, down, config.gain(_layer_and_role(down)[0], down.shape[0], alpha))


def _number(tensor: StoredTensor) -> float:
    """Return the value of a tensor that holds one number, or else NaN."""
    if math.prod(tensor.shape) != 1 or tensor.dtype not in ("BF16", *_NUMBERS):
        return math.nan
    # A bfloat16 is the upper half of a float32.
    padding = b"\0\0" if tensor.dtype == "BF16" else b""
    return float(struct.unpack(_NUMBERS.get(tensor.dtype, "<f"), padding + tensor.read())[0])


def _by_pattern(
    patterns: Mapping[re.Pattern[str], float] | None, layer: str, default: float | None
) -> float | None:
    """Return the value of the first pattern that matches the end of the layer's name, as in
    PEFT."""
    # A layer may have been wrapped before PEFT saw its name, or after.
    names = layer, framework.without_training_wrappers(layer)
    for pattern, value in (patterns or {}).items():
        if any(re.match(rf"(.*\.)?({pattern.pattern})$", name) for name in names):
            return value
    return default
