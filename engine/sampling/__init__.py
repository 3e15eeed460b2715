"""Noise schedules, the samplers that follow them, and the cache that skips steps."""
