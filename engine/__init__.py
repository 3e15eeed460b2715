"""Cosmos 3 in PyTorch. Start at `engine.py`; the model itself is `model/transformer.py`."""
