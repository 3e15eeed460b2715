"""Triton versions of the functions in `engine.ops`, imported only on a GPU.

Sizes that vary by request are never specialised on, so no prompt or shape recompiles, and
nothing is autotuned, so timing never decides the bits.
"""
