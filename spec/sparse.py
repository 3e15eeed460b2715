"""The sizes of `speedup: sparse`, which are those of FlashAttention-3's own tiles."""

BLOCK = 128
"""The queries that share one choice of keys."""
PAGE = 176
"""The keys that are kept or left out together."""
FP8_PAGE = 224
"""The size of a page where attention runs in FP8."""
DEFAULT_TOLERANCE = 0.05
