"""Ways to spread the model over ranks, one idea to a file."""
