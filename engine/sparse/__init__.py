"""`speedup: sparse`: block-sparse attention that chooses its blocks, and checks its choice."""
