"""Sends a manifest to a batch: it makes a plan, and then applies it."""
