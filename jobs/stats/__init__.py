"""Usage statistics. Events go into a ledger, and upkeep adds them to rollups by time."""
