"""The Wan 2.2 autoencoder, channels-last, a few frames at a time.

Activations are `[frames, rows, columns, channels]`. Convolutions are causal in time: each
remembers its last two input frames. Modules bear the checkpoint's names.
"""
