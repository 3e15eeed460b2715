"""NVIDIA's causal models, which make a clip a few frames at a time after those they have stored."""
