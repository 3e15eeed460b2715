"""Fused operations. `ops.py` defines them in PyTorch; the other files hold their Triton kernels.

The kernels are imported only on a GPU. None is specialised on a size that varies by request, so
a new prompt or shape compiles nothing. None is autotuned, so results never depend on timing.
"""
