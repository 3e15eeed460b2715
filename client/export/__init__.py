"""Writing a batch's clips as a dataset."""
