"""Reading inputs, writing clips, and the gate that each clip must pass."""
