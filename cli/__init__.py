"""The `reelq` command."""
