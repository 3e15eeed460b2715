"""Writes a batch's clips as a dataset."""
