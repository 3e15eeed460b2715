"""Cosmos 3 in PyTorch. Start at `engine.py`; the model itself is `transformer.py`."""
