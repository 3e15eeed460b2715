"""Reads a file of prompts into checked rows, with no server and in bounded memory."""

from .manifest import BadRows, Manifest

__all__ = ["BadRows", "Manifest"]
