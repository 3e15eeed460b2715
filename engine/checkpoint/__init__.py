"""Finding a model, reading its weights, and loading one rank's share of them."""
