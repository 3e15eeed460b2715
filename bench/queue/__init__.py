"""`reelq bench queue`: how fast the queue is on Postgres, apart from any model."""
