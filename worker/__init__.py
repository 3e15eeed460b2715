"""A worker process. Start at `replica.py`, the loop that claims jobs and steps them."""
