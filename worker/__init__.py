"""A worker process. Start at `schedule.py`, which picks what a replica does, and `replica.py`."""
