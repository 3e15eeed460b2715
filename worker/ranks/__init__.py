"""The processes that hold the GPUs: `group.py` supervises them, and `handler.py` runs inside."""
