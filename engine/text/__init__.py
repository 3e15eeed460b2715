"""From a prompt to the keys and values (the KV cache) that the generation tower attends to."""
