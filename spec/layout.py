"""How one replica spreads a generation over its GPUs."""

import re
from collections.abc import Iterable, Iterator

from pydantic import BaseModel, ConfigDict

from .architecture import TransformerConfig
from .errors import CannotServe, InvalidRequest
from .jsontext import brief

_COUNT = "[1-9][0-9]{0,2}"


class Layout(BaseModel):
    model_config = ConfigDict(frozen=True)

    tensor: int = 1
    cfg: int = 1
    ulysses: int = 1
    hsdp: int = 1
    """How many ranks share one copy of the weights."""
    offload: bool = False

    @classmethod
    def from_flags(
        cls,
        tensor: int = 1,
        cfg: int = 1,
        ulysses: int = 1,
        use_hsdp: bool = False,
        hsdp_shard_size: int | None = None,
        offload: bool = False,
    ) -> "Layout":
        if cfg not in (1, 2):
            raise CannotServe(f"--cfg-parallel-size {cfg}: guidance has two branches; use 1 or 2")
        if not use_hsdp and hsdp_shard_size is None:
            return cls(tensor=tensor, cfg=cfg, ulysses=ulysses, offload=offload)
        if tensor > 1 or offload:
            other = "--tensor-parallel-size" if tensor > 1 else "--enable-layerwise-offload"
            raise CannotServe(
                f"HSDP and {other} both decide where the weights live; use one of them"
            )
        shard = hsdp_shard_size or cfg * ulysses
        if cfg * ulysses == 1:
            ulysses = shard
        if hsdp_shard_size is None and shard == 1:
            raise CannotServe("--use-hsdp needs ranks to shard across; add --hsdp-shard-size N")
        if cfg * ulysses % shard:
            raise CannotServe(
                f"--hsdp-shard-size {shard} does not divide the {cfg * ulysses} ranks of "
                f"CFG {cfg} x Ulysses {ulysses}; use --hsdp-shard-size {cfg * ulysses}"
            )
        return cls(cfg=cfg, ulysses=ulysses, hsdp=shard)

    @property
    def gpus(self) -> int:
        return self.tensor * self.cfg * self.ulysses

    @property
    def label(self) -> str:
        """A short name, such as `cfg2-ulysses4-hsdp8`; `single` for one plain GPU."""
        degrees = {"tp": self.tensor, "cfg": self.cfg, "ulysses": self.ulysses, "hsdp": self.hsdp}
        parts = [f"{name}{degree}" for name, degree in degrees.items() if degree > 1]
        if self.offload:
            parts.append("offload")
        return "-".join(parts) or "single"

    @property
    def flags(self) -> str:
        """The command-line flags that ask for this layout."""
        degrees = {
            "--tensor-parallel-size": self.tensor,
            "--cfg-parallel-size": self.cfg,
            "--ulysses-degree": self.ulysses,
            "--use-hsdp --hsdp-shard-size": self.hsdp,
        }
        parts = [f"{flag} {degree}" for flag, degree in degrees.items() if degree > 1]
        if self.offload:
            parts.append("--enable-layerwise-offload")
        return " ".join(parts)

    def misfit(self, config: TransformerConfig) -> str | None:
        """Say why this layout cannot split a model's heads and columns, or return None if it
        can."""
        queries, keys = config.num_attention_heads, config.num_key_value_heads
        ways = self.tensor * self.ulysses
        both = f"tensor {self.tensor} x Ulysses {self.ulysses} = {ways}"
        for name, degree in ((f"tensor {self.tensor}", self.tensor), (both, ways)):
            if queries % degree:
                return f"{name} does not divide the model's {queries} attention heads"
            if keys % degree and degree % keys:
                return f"{name} is neither a divisor nor a multiple of {keys} key/value heads"
        if config.intermediate_size % self.tensor:
            return f"tensor {self.tensor} does not divide {config.intermediate_size} MLP columns"
        return None


_EIGHT_GPUS = Layout(cfg=2, ulysses=4, hsdp=8)


def layouts(gpus: int, config: TransformerConfig) -> Iterator[Layout]:
    """Yield every way to split a model over exactly `gpus`, the least communication first."""
    for tensor in range(1, gpus + 1):
        for cfg in (2, 1):
            layout = Layout(tensor=tensor, cfg=cfg, ulysses=gpus // (tensor * cfg))
            if layout.gpus == gpus and not layout.misfit(config):
                yield layout
                if tensor == 1 and gpus > 1:
                    yield layout.model_copy(update={"hsdp": gpus})


def parse_layouts(text: str, flag: str) -> list[tuple[int, Layout]]:
    """Parse a text like `1x8,4x2,2xcfg2-ulysses2` into replica counts and layouts."""
    found = []
    for entry in text.split(","):
        match = re.fullmatch(rf"({_COUNT})x(.+)", entry.strip().lower())
        layout = layout_named(match[2]) if match else None
        if match is None or layout is None:
            raise InvalidRequest(
                f"{flag}: {brief(entry)} is neither replicas x GPUs, such as 2x4, nor replicas "
                "x degrees, such as 2xtp4 or 1xcfg2-ulysses4-hsdp8"
            )
        found.append((int(match[1]), layout))
    return found


def layout_named(name: str) -> Layout | None:
    """Return the layout with this label. A bare GPU count means that of the published study."""
    if re.fullmatch(_COUNT, name):
        return _EIGHT_GPUS if name == "8" else Layout(tensor=int(name))
    parts = name.split("-")
    degrees = {}
    for part in parts:
        if match := re.fullmatch(rf"(tp|cfg|ulysses|hsdp)({_COUNT})", part):
            if match[1] in degrees:
                return None
            degrees[match[1]] = int(match[2])
        elif part not in ("single", "offload"):
            return None
    return Layout.from_flags(
        tensor=degrees.get("tp", 1),
        cfg=degrees.get("cfg", 1),
        ulysses=degrees.get("ulysses", 1),
        hsdp_shard_size=degrees.get("hsdp"),
        offload="offload" in parts,
    )


def label_of_mix(groups: Iterable[tuple[int, Layout]]) -> str:
    """Write replica counts and layouts as `parse_layouts` reads them."""
    return ",".join(f"{count}x{layout.label.replace('single', '1')}" for count, layout in groups)
