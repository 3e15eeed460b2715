"""How ranks share a generation: their process groups, and the splits of tokens, rows and weights.

`model/sharding.py` applies tensor parallelism and Ulysses to the transformer, and `denoiser.py`
divides the guidance branches for CFG parallelism.
"""
