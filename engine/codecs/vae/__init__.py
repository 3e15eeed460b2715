"""The Wan 2.2 video autoencoder, which works through a clip in chunks of a few frames.

Activations are channels-last: `[frames, rows, columns, channels]`. Convolutions are causal in
time, so each keeps its last two input frames for the next chunk. Modules have the checkpoint's
names.
"""
