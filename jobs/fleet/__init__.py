"""Workers, their replicas, and the pools that they serve."""
