"""Muon for the inner matrices and Adam for the rest, in a form that a CUDA graph can capture.

PyTorch's own Muon does not accept convolutions, and reads its learning rate on the CPU.
"""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

_MUON_RATE, _ADAM_RATE, _MOMENTUM, _DECAY = 0.012, 0.002, 0.95, 0.01
_OUTER = ("conv_in", "conv_out", "quant_conv", "proj_in", "proj_out", "time_in", "embedding")


class Optimizer:
    def __init__(self, model: nn.Module) -> None:
        self._parameters = list(model.parameters())
        self._matrices: dict[torch.Size, list[Tensor]] = defaultdict(list)
        rest = []
        for name, parameter in model.named_parameters():
            inner = parameter.squeeze().dim() > 1 and not any(part in name for part in _OUTER)
            if inner:
                self._matrices[parameter.shape].append(parameter)
            else:
                rest.append(parameter)
        self._rate = rest[0].new_zeros(())
        self._adam = torch.optim.Adam(
            rest, self._rate, betas=(0.9, 0.98), fused=True, capturable=rest[0].is_cuda
        )
        self._momenta = [
            group[0].new_zeros(len(group), shape[0], shape[1:].numel())
            for shape, group in self._matrices.items()
        ]

    def set_progress(self, done: float) -> None:
        """Set the learning rate. It rises over a run's first 2%, and falls to 0 over the last
        80%."""
        self._rate.fill_(_ADAM_RATE * min(done / 0.02, 1, (1 - done) / 0.8))

    @torch.no_grad()
    def step(self, loss: Tensor) -> None:
        gradients = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = torch.empty_like(parameter).copy_(gradient)
        nn.utils.clip_grad_norm_(self._parameters, 1.0)
        self._adam.step()
        rate = self._rate * (_MUON_RATE / _ADAM_RATE)
        for group, momentum in zip(self._matrices.values(), self._momenta, strict=True):
            stacked = torch.stack(
                [matrix.grad.flatten(1) for matrix in group if matrix.grad is not None]
            )
            momentum.lerp_(stacked, 1 - _MOMENTUM)
            updates = _orthogonal(stacked.lerp(momentum, _MOMENTUM)) * rate
            for matrix, update in zip(group, updates, strict=True):
                matrix.mul_(1 - _DECAY * rate).sub_(update.reshape(matrix.shape))

    def state_dict(self) -> dict[str, object]:
        return {"adam": self._adam.state_dict(), "momenta": self._momenta}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._adam.load_state_dict(state["adam"])
        self._adam.param_groups[0]["lr"] = self._rate
        self._momenta = state["momenta"]


def _orthogonal(matrices: Tensor) -> Tensor:
    """Bring each matrix's singular values close to one, by Muon's Newton-Schulz iteration."""
    rows, columns = matrices.shape[1:]
    if rows > columns:
        return _orthogonal(matrices.mT).mT * math.sqrt(rows / columns)
    x = matrices / (matrices.square().sum((1, 2), keepdim=True).sqrt() + 1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x
