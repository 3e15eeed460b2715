"""Request latency and node throughput of a server, as its clients see them."""
