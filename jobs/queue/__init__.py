"""A job from submission to result. Start at `transitions.py`, which has every state change."""
