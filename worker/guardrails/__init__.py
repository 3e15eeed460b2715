"""NVIDIA's safety checks: which models get them, and running them."""
