"""`reelq bench queue`: measures the queue itself on Postgres, leaving out any model's time."""
