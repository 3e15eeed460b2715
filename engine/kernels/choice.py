"""The kernels that this process does without. `proof.py` decides that, before any job runs."""

from typing import Literal

Backend = Literal["flash-attention-3", "cudnn", "flash-attention-2", "sdpa"]
"""The kernels for dense attention, in order of preference. `sdpa` runs on every device."""
Kernel = Backend | Literal["paged-attention", "fused-mlp", "fp8"]

ruled_out: set[Kernel] = set()
