"""Commands that measure and plan."""
