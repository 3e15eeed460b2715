"""The MLP's first projection fused with SwiGLU, for Hopper GPUs. `ops.py` has its definition.

Gate and value are combined in registers, so a block's widest tensor is never written to memory.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from .choice import ruled_out
from .transformer import activate

_TILE, _DEPTH = 128, 64
# This many row tiles are multiplied by the same weights while those are in the L2 cache.
_GROUP = 16


@triton.jit(do_not_specialize=["rows"])
def _project_swiglu(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    rows: int,
    inputs: tl.constexpr,
    outputs: tl.constexpr,
    tile: tl.constexpr,
    depth: tl.constexpr,
    group: tl.constexpr,
    programs: tl.constexpr,
) -> None:
    down = tl.cdiv(rows, tile)
    across: tl.constexpr = outputs // tile
    for index in tl.range(tl.program_id(0), down * across, programs, flatten=True):
        first, within = index // (group * across) * group, index % (group * across)
        height = min(down - first, group)
        row, column = (first + within % height) * tile, within // height * tile
        total = tl.zeros((tile, 2 * tile), tl.float32)
        for k in range(inputs // depth):
            both = weight.load([0, column, k * depth]).reshape(2 * tile, depth)
            total = tl.dot(x.load([row, k * depth]), both.T, total)
        gate, value = tl.split(tl.permute(tl.reshape(total, (tile, 2, tile)), (0, 2, 1)))
        out.store([row, column], (gate * tl.sigmoid(gate) * value).to(tl.bfloat16))


def project_activate(x: Tensor, weight: Tensor, gated: bool) -> Tensor:
    (rows, inputs), outputs = x.shape, len(weight) // 2
    processors = 0 if "fused-mlp" in ruled_out else _hopper_processors(x.device)
    if (
        not (processors and gated and x.dtype == torch.bfloat16)
        or inputs % _DEPTH
        or outputs % _TILE
    ):
        return activate(x @ weight.T, gated)
    out = x.new_empty(rows, outputs)
    _project_swiglu[(processors,)](
        TensorDescriptor.from_tensor(x, [_TILE, _DEPTH]),
        TensorDescriptor.from_tensor(weight.view(2, outputs, inputs), [2, _TILE, _DEPTH]),
        TensorDescriptor.from_tensor(out, [_TILE, _TILE]),
        rows,
        inputs,
        outputs,
        _TILE,
        _DEPTH,
        _GROUP,
        processors,
        num_warps=8,
        num_stages=3,
    )
    return out


@functools.cache
def _hopper_processors(device: torch.device) -> int:
    """Return the number of SMs on a Hopper GPU, or 0 elsewhere. The kernel suits no other."""
    card = torch.cuda.get_device_properties(device)
    return int(card.multi_processor_count) if card.major == 9 else 0
