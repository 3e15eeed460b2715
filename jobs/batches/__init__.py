"""Batches: named sets of rows, each row with one current job in the batch's own lane."""
