"""Writing clips, and the gate that each must pass."""
