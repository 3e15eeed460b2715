"""`reelq bench serve`: measures a server's latency and throughput, as its clients see them."""
