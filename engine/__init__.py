"""Cosmos 3 in PyTorch. Start reading at `engine.py`; the network is in `model/transformer.py`."""
