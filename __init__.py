"""A job queue that generates video with NVIDIA Cosmos 3."""

__version__ = "0.3.0"
