"""Proves a rank's kernels against their plain definitions, and rules out those that fail.

A library's kernel can be missing or wrong on one kind of GPU only, or for one number of heads. So
each is tried on this GPU, with this rank's heads. All ranks come to the same verdicts, since they
must take the same paths through their collectives.
"""

import logging
import os
from collections.abc import Callable
from functools import partial
from typing import get_args

import torch
from torch import Tensor

from ..spec.errors import CannotServe
from ..spec.sparse import BLOCK, PAGE
from .engine import Engine
from .kernels import ops
from .kernels.choice import Backend, Kernel, ruled_out
from .model import attention, linear
from .sparse import paged

log = logging.getLogger(__name__)

DISABLED = "REELQ_DISABLE_KERNELS"
_OPTIONAL: tuple[Kernel, ...] = (*get_args(Backend)[:-1], "paged-attention", "fused-mlp", "fp8")
# Rounding to BF16 causes about an eighth of this error.
_TOLERANCE = 1 / 32
# No kernel's tiles divide these numbers of tokens.
_VIDEO_TOKENS, _TEXT_TOKENS = attention.LEAST_PLANNED_KEYS + 75, 141


@torch.no_grad()
def prove_kernels(engine: Engine) -> None:
    """Rule out each kernel that is disabled, missing or wrong. Every rank must call this."""
    ruled_out.update(_disabled())
    device, dtype = engine.device, engine.dtype
    for name in get_args(Backend):
        if _keeps(engine, name, attention.backend(device, dtype) == name, _attention_error):
            break
    else:
        raise CannotServe("No kernel attends correctly on this GPU; the log has each one's fault")
    _keeps(engine, "paged-attention", paged.has_kernel(device, dtype), _paged_error)
    _keeps(engine, "fp8", linear.has_fp8(device, dtype), _fp8_error)


def _disabled() -> list[Kernel]:
    names = set(os.environ.get(DISABLED, "").replace(",", " ").split())
    if unknown := names.difference(_OPTIONAL):
        raise CannotServe(f"{DISABLED}: {min(unknown)!r} is not one of {', '.join(_OPTIONAL)}")
    return [name for name in _OPTIONAL if name in names]


def _keeps(
    engine: Engine, kernel: Kernel, is_in_use: bool, error_of: Callable[[Engine], Tensor]
) -> bool:
    """Return whether every rank uses this kernel and finds it right. If not, none may use it."""
    fault = _find_fault(partial(error_of, engine)) if is_in_use else None
    works = torch.tensor([int(is_in_use and not fault)], device=engine.device)
    if engine.mesh.world.gather(works).all():
        return True
    if is_in_use:
        ruled_out.add(kernel)
        cause = fault or "another rank cannot use it"
        log.warning("The kernel %s is left out, and a slower one stands in: %s", kernel, cause)
    return False


def _find_fault(measure_error: Callable[[], Tensor]) -> str | None:
    try:
        error = float(measure_error())
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:
        cause = str(failure).partition("\n")[0]
        return f"it does not run ({type(failure).__name__}: {cause})"
    return None if error <= _TOLERANCE else f"its error is {error:.2g}, of {_TOLERANCE:.2g} allowed"


def _attention_error(engine: Engine) -> Tensor:
    """Attend as the generation tower does, and then as the text tower does."""
    heads, key_heads, head_dim = _heads_of(engine)
    draw, keys = _drawing(engine), _VIDEO_TOKENS + _TEXT_TOKENS
    q, kv = draw(1, _VIDEO_TOKENS, heads, head_dim), draw(1, keys, 2 * key_heads, head_dim)
    exact, exact_log_sums = _attend_plainly(q[0], kv[0])
    _, log_sums = attention.attend_with_log_sums(q, kv)
    text_q, text_kv = q[:, :_TEXT_TOKENS], kv[:, :_TEXT_TOKENS]
    of_text = attention.attend(text_q, text_kv, [_TEXT_TOKENS], causal=True)
    return _largest(
        _row_errors(attention.attend(q, kv, [keys])[0], exact),
        log_sums[0] - exact_log_sums,
        _row_errors(of_text[0], _attend_plainly(text_q[0], text_kv[0], causal=True)[0]),
    )


def _attend_plainly(q: Tensor, kv: Tensor, causal: bool = False) -> tuple[Tensor, Tensor]:
    """Return attention by its definition, in float32, and the log-sum-exps of the scores."""
    k, v = kv.chunk(2, dim=1)
    group, results, log_sums = q.shape[1] // k.shape[1], [], []
    for head in range(q.shape[1]):
        scores = q[:, head].float() @ k[:, head // group].float().T / q.shape[2] ** 0.5
        if causal:
            scores += torch.full_like(scores, -torch.inf).triu(1)
        results.append(scores.softmax(1) @ v[:, head // group].float())
        log_sums.append(scores.logsumexp(1))
    return torch.stack(results, dim=1), torch.stack(log_sums)


def _paged_error(engine: Engine) -> Tensor:
    """Attend from two blocks, each to some of four pages, the last of which it uses in part."""
    (heads, key_heads, head_dim), draw = _heads_of(engine), _drawing(engine)
    q, (k, v) = draw(2, BLOCK, heads // key_heads, head_dim), draw(2, 4, PAGE, 1, head_dim)
    integers = partial(torch.tensor, dtype=torch.int32, device=engine.device)
    pages = integers([[0, 2, 3], [1, 3, 3]]), integers([3 * PAGE - 5, 2 * PAGE - 5]), slice(None)
    exact, exact_log_sums = paged.attend_with_sdpa(q.float(), k.float(), v.float(), *pages)
    out, log_sums = paged.attend_paged(q, k, v, None, *pages)
    return _largest(_row_errors(out, exact), log_sums - exact_log_sums)


def _fp8_error(engine: Engine) -> Tensor:
    """Multiply rows of unlike sizes, so that a scale which is ignored or misplaced shows."""
    draw, width = _drawing(engine), engine.architecture.transformer.hidden_size
    x, weight = (ops.quantize(draw(rows, width) * draw(rows, 1)) for rows in (_TEXT_TOKENS, 256))
    exact = (x.values.float() * x.scales) @ (weight.values.float() * weight.scales).T
    return _largest(_row_errors(linear.multiply(x, weight, None, engine.dtype), exact))


def _heads_of(engine: Engine) -> tuple[int, int, int]:
    """Return how many query heads and key heads this rank attends with, and their size."""
    config, mesh = engine.architecture.transformer, engine.mesh
    heads = config.num_attention_heads // (mesh.tensor.size * mesh.ulysses.size)
    return heads, engine.model.generation.split.key_heads, config.head_dim


def _drawing(engine: Engine) -> Callable[..., Tensor]:
    """Return a function that draws normal values of a shape, the same at every start."""
    generator = torch.Generator(engine.device).manual_seed(0)
    return partial(torch.randn, generator=generator, dtype=engine.dtype, device=engine.device)


def _row_errors(result: Tensor, exact: Tensor) -> Tensor:
    errors: Tensor = (result.float() - exact).norm(dim=-1) / exact.norm(dim=-1)
    return errors


def _largest(*errors: Tensor) -> Tensor:
    return torch.cat([part.flatten() for part in errors]).abs().max()
