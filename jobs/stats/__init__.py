"""Usage that outlives its jobs: a ledger of events, folded into rollups by time."""
