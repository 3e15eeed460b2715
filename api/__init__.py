"""The HTTP API. Its routes are thin, and call the job layer in `jobs`."""
