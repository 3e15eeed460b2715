"""The autoencoders that turn frames and sound into latents and back."""
