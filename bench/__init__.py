"""The benchmarks of `reelq bench`, and the planner of `reelq plan`."""
